// Mock of the CUDA C++ and runtime subset that cuda/ uses, for a host compiler. Names, signatures
// and values match the toolkit.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "block.h"
#include "device_memory.h"

#define CUDART_VERSION 13050
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

using dim3 = sim::Extent;
using sim::blockDim;
using sim::blockIdx;
using sim::gridDim;
using sim::threadIdx;

inline void __syncthreads(sim::Location location = sim::Location::current()) {
  sim::waitAtBarrier(location);
}

inline void __syncwarp(sim::Location location = sim::Location::current()) {
  sim::runWarpInstruction(location, nullptr, [](const sim::Lanes&) {});
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int distance,
                  sim::Location location = sim::Location::current()) {
  struct Operands {
    T value;
    int distance;
    T result;
  } local{value, distance, {}};
  sim::checkFullMask(mask);
  sim::runWarpInstruction(location, &local, [](const sim::Lanes& lanes) {
    for (int lane = 0; lane < sim::kWarpSize; ++lane) {
      Operands& dst = lanes.get<Operands>(lane);
      dst.result = lanes.get<Operands>((lane ^ dst.distance) % sim::kWarpSize).value;
    }
  });
  return local.result;
}

inline uint32_t __ballot_sync(uint32_t mask, bool vote,
                              sim::Location location = sim::Location::current()) {
  uint32_t local = vote;
  sim::checkFullMask(mask);
  sim::runWarpInstruction(location, &local, [](const sim::Lanes& lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < sim::kWarpSize; ++lane) votes |= lanes.get<uint32_t>(lane) << lane;
    for (int lane = 0; lane < sim::kWarpSize; ++lane) lanes.get<uint32_t>(lane) = votes;
  });
  return local;
}

// Integers only: a float atomic would make results depend on the thread order.
inline int atomicAdd(int* address, int value) {
  sim::checkAccess(sim::Space::any, address, sizeof(int));
  sim::checkOrderedAccess(address);
  *address += value;
  return *address - value;
}

inline int __clz(int bits) {
  return std::countl_zero(static_cast<uint32_t>(bits));
}

inline int __ffs(int bits) {
  return bits == 0 ? 0 : std::countr_zero(static_cast<uint32_t>(bits)) + 1;
}

inline float __uint_as_float(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

inline uint32_t __float_as_uint(float value) {
  return std::bit_cast<uint32_t>(value);
}

inline float __fdividef(float dividend, float divisor) {
  return dividend / divisor;
}

inline float rsqrtf(float value) {
  return 1.0f / sqrtf(value);
}

template <std::signed_integral T>
T min(T left, T right) {
  return left < right ? left : right;
}

template <std::signed_integral T>
T max(T left, T right) {
  return left > right ? left : right;
}

inline float max(float left, float right) {
  return fmaxf(left, right);
}

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorStubLibrary = 34,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoDevice = 100,
  cudaErrorIllegalState = 401,
  cudaErrorNotReady = 600,
  cudaErrorLaunchFailure = 719,
  cudaErrorStreamCaptureUnsupported = 900,
  cudaErrorStreamCaptureInvalidated = 901,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2 };
enum cudaStreamCaptureMode { cudaStreamCaptureModeThreadLocal = 1 };
struct cudaFuncAttributes {
  int ptxVersion;
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
constexpr unsigned cudaStreamNonBlocking = 1;
constexpr unsigned cudaEventDisableTiming = 2;

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;

struct cudaDeviceProp {
  char name[256];
  struct {
    char bytes[16];
  } uuid;
  int major;
  int minor;
  int multiProcessorCount;
  size_t sharedMemPerMultiprocessor;
  size_t reservedSharedMemPerBlock;
};

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetLastError();
// Unlike the toolkit's, returns the detailed message of this thread's last error.
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMallocHost(void** host, size_t bytes);
cudaError_t cudaFreeHost(void* host);
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
// Each call executes one pending operation of `stream`.
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventDestroy(cudaEvent_t event);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);

namespace sim {

int getPtxVersion();
cudaError_t setSharedLimit(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, Kernel body);

template <typename T>
void checkDeviceArgument(const T& argument) {
  if constexpr (std::is_pointer_v<T>) {
    if (argument) checkAccess(Space::global, argument, 1);
  }
}

}  // namespace sim

template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int value) {
  return sim::setSharedLimit(reinterpret_cast<const void*>(kernel), value);
}

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Parameters...)) {
  attributes->ptxVersion = sim::getPtxVersion();
  return cudaSuccess;
}

// Copies the arguments immediately, as a real launch or graph node does.
template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return sim::launch(*config, reinterpret_cast<const void*>(kernel),
                     [kernel, ... copies = Parameters(arguments)] {
                       (sim::checkDeviceArgument(copies), ...);
                       kernel(copies...);
                     });
}
