// Device discovery, error checking and RAII handles.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <memory>

namespace cerl::cuda {

void check(cudaError_t status, const char* operation);
void check(cublasStatus_t status, const char* operation);
// Converts `size` to the int that CUDA APIs take. Throws on overflow.
int toInt32(int64_t size, const char* operation);

// Returns the first visible GPU. Throws if there is none, or if it cannot run these kernels.
cudaDeviceProp findDevice();

// Ignores the status: destructors cannot throw, and a device error is sticky.
template <auto Destroy>
struct Deleter {
  void operator()(auto handle) const { Destroy(handle); }
};

template <typename Handle, auto Destroy>
using UniqueHandle = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<Destroy>>;

using DeviceMemory = UniqueHandle<void*, cudaFree>;
using Event = UniqueHandle<cudaEvent_t, cudaEventDestroy>;

struct LaunchStream {
  LaunchStream(cudaStream_t stream, bool isDependent = false)
      : stream(stream), isDependent(isDependent) {}

  cudaStream_t stream;
  // Programmatic dependent launch: the kernel may start before the previous one completes. It must
  // call `waitForPreviousKernel` before any write, and before reading another kernel's output.
  bool isDependent;
};

// Creates an event for synchronization only, with timing disabled.
Event createEvent();

}  // namespace cerl::cuda
