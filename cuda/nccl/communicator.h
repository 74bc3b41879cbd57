// An NCCL communicator over all ranks. NCCL is loaded at run time. Untested on GPUs.
#pragma once

#include <functional>

#include "cuda/device.h"

namespace cerl::cuda {

// Not thread-safe. Any failure aborts the communicator, and every later call throws.
class Communicator {
 public:
  // Broadcasts `data` from rank 0 to every rank.
  using BroadcastId = std::function<void(void* data, int64_t bytes)>;

  Communicator(int rank, int worldSize, const BroadcastId& broadcastId);

  // Both operate in place.
  void sum(float* values, size_t count, int root, cudaStream_t stream);
  void broadcast(void* data, size_t bytes, int root, cudaStream_t stream);
  // Polls `stream`, because cudaStreamSynchronize would hang after a network error.
  void wait(cudaStream_t stream);
  // Cancels the pending transfers.
  void abort() noexcept;

 private:
  void checkStatus(int status, const char* operation);
  void checkAsyncError();

  void* handle_ = nullptr;
};

}  // namespace cerl::cuda
