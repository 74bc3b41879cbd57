// Asynchronous uploads through pinned memory.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/device.h"
#include "model/numbers.h"

namespace cerl::cuda {

// Double-buffered: the host fills one buffer while the device copies from the other.
class PinnedStaging {
 public:
  explicit PinnedStaging(cudaStream_t stream) : stream_(stream) {
    for (Buffer& buffer : buffers_) {
      void* memory = nullptr;
      check(cudaMallocHost(&memory, kBufferBytes), "cudaMallocHost");
      buffer.memory.reset(memory);
    }
  }

  void upload(void* data, const void* host, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes;) {
      if (usedBytes_ == kBufferBytes) swapBuffers();
      const int64_t count = std::min(bytes - offset, kBufferBytes - usedBytes_);
      char* staged = static_cast<char*>(buffers_[0].memory.get()) + usedBytes_;
      memcpy(staged, static_cast<const char*>(host) + offset, count);
      char* dst = static_cast<char*>(data) + offset;
      check(cudaMemcpyAsync(dst, staged, count, cudaMemcpyHostToDevice, stream_), "upload");
      usedBytes_ += roundUp(count, kCopyAlignment);
      offset += count;
    }
  }

 private:
  static constexpr int64_t kBufferBytes = 8 << 20;
  static constexpr int64_t kCopyAlignment = 256;

  struct Buffer {
    UniqueHandle<void*, cudaFreeHost> memory;
    Event copyDone = createEvent();
  };

  void swapBuffers() {
    check(cudaEventRecord(buffers_[0].copyDone.get(), stream_), "upload");
    std::swap(buffers_[0], buffers_[1]);
    // Synchronizing on an event that was never recorded returns immediately.
    check(cudaEventSynchronize(buffers_[0].copyDone.get()), "upload");
    usedBytes_ = 0;
  }

  cudaStream_t stream_;
  std::array<Buffer, 2> buffers_;  // The host fills buffers_[0].
  int64_t usedBytes_ = 0;
};

}  // namespace cerl::cuda
