#include "cuda/device.h"

#include <format>
#include <limits>
#include <stdexcept>
#include <string>

namespace cerl::cuda {
namespace {

// bfloat16 mma.sync and cp.async require Ampere.
constexpr int kMinMajorCapability = 8;

[[noreturn]] void throwCudaError(const char* operation, const std::string& reason) {
  throw std::runtime_error(std::format("CUDA failed in {}: {}", operation, reason));
}

std::string describeInitError(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) {
    return "no NVIDIA driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
           " was found (libcuda.so.1 is missing or too old). Install or update the driver";
  }
  if (status == cudaErrorNoDevice) {
    return "the NVIDIA driver reports no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES";
  }
  return std::string("the NVIDIA driver failed to initialize (") + cudaGetErrorString(status) +
         "). Check nvidia-smi";
}

}  // namespace

void check(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  // Clear the error, or cuBLAS would report it after its next launch.
  cudaGetLastError();
  throwCudaError(operation, cudaGetErrorString(status));
}

void check(cublasStatus_t status, const char* operation) {
  if (status != CUBLAS_STATUS_SUCCESS) throwCudaError(operation, cublasGetStatusString(status));
}

int toInt32(int64_t size, const char* operation) {
  if (size > std::numeric_limits<int>::max()) {
    throwCudaError(operation, std::format("dimension {} exceeds the int32 range", size));
  }
  return static_cast<int>(size);
}

Event createEvent() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return Event(event);
}

cudaDeviceProp findDevice() {
  int deviceCount = 0;
  const cudaError_t status = cudaGetDeviceCount(&deviceCount);
  if (status != cudaSuccess) {
    throw std::runtime_error("CUDA is unavailable: " + describeInitError(status) +
                             ", or use --device cpu.");
  }
  cudaDeviceProp device{};
  check(cudaGetDeviceProperties(&device, 0), "cudaGetDeviceProperties");
  if (device.major < kMinMajorCapability) {
    throw std::runtime_error(
        std::format("CUDA is unavailable: {} has compute capability {}.{}, expected 8.0 or later. "
                    "Use --device cpu.",
                    device.name, device.major, device.minor));
  }
  return device;
}

}  // namespace cerl::cuda
