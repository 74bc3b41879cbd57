#include "cuda/nccl/communicator.h"

#include <chrono>
#include <thread>
#include <utility>

#include "model/library.h"

namespace cerl::cuda {
namespace {

// The ABI of nccl.h, stable throughout version 2. Enums are passed as int.
struct UniqueId {
  char internal[128];
};
using GetUniqueId = int(UniqueId* id);
using CommInitRank = int(void** comm, int worldSize, UniqueId id, int rank);
using CommGetAsyncError = int(void* comm, int* status);
using CommAbort = int(void* comm);
using GetErrorString = const char*(int status);
using Reduce = int(const void* src, void* dst, size_t count, int dtype, int op, int root,
                   void* comm, cudaStream_t stream);
using Broadcast = int(const void* src, void* dst, size_t count, int dtype, int root, void* comm,
                      cudaStream_t stream);
constexpr int kSuccess = 0;
constexpr int kSum = 0;
constexpr int kUint8 = 1;
constexpr int kFloat32 = 7;

constexpr std::chrono::microseconds kPollInterval{100};

template <typename Function>
Function* findFunction(const char* name) {
  static const Library library(
      "libnccl.so.2",
      "Multi-GPU training requires NCCL 2 for CUDA 13. Install NVIDIA's package libnccl2, or add "
      "the directory of libnccl.so.2 to LD_LIBRARY_PATH.");
  return library.findSymbol<Function>(name);
}

}  // namespace

Communicator::Communicator(int rank, int worldSize, const BroadcastId& broadcastId) {
  UniqueId id{};
  if (rank == 0) checkStatus(findFunction<GetUniqueId>("ncclGetUniqueId")(&id), "ncclGetUniqueId");
  broadcastId(&id, sizeof id);
  const auto initRank = findFunction<CommInitRank>("ncclCommInitRank");
  checkStatus(initRank(&handle_, worldSize, id, rank), "ncclCommInitRank");
}

void Communicator::sum(float* values, size_t count, int root, cudaStream_t stream) {
  checkAsyncError();
  static const auto reduce = findFunction<Reduce>("ncclReduce");
  checkStatus(reduce(values, values, count, kFloat32, kSum, root, handle_, stream), "ncclReduce");
}

void Communicator::broadcast(void* data, size_t bytes, int root, cudaStream_t stream) {
  checkAsyncError();
  static const auto broadcast = findFunction<Broadcast>("ncclBroadcast");
  checkStatus(broadcast(data, data, bytes, kUint8, root, handle_, stream), "ncclBroadcast");
}

void Communicator::wait(cudaStream_t stream) {
  while (true) {
    const cudaError_t status = cudaStreamQuery(stream);
    // Check even if the stream is idle, because a failed transfer may also have completed.
    checkAsyncError();
    if (status != cudaErrorNotReady) return check(status, "an NCCL transfer");
    std::this_thread::sleep_for(kPollInterval);
  }
}

void Communicator::abort() noexcept {
  if (handle_) findFunction<CommAbort>("ncclCommAbort")(std::exchange(handle_, nullptr));
}

void Communicator::checkStatus(int status, const char* operation) {
  if (status == kSuccess) return;
  abort();
  const char* reason = findFunction<GetErrorString>("ncclGetErrorString")(status);
  throw std::runtime_error(std::string("NCCL failed in ") + operation + ": " + reason +
                           ". Set NCCL_DEBUG=WARN for details.");
}

void Communicator::checkAsyncError() {
  if (!handle_) throw std::runtime_error("The NCCL communicator was aborted by an earlier error.");
  int status = kSuccess;
  static const auto getAsyncError = findFunction<CommGetAsyncError>("ncclCommGetAsyncError");
  checkStatus(getAsyncError(handle_, &status), "ncclCommGetAsyncError");
  checkStatus(status, "a transfer");
}

}  // namespace cerl::cuda
