// Warp and block all-reduce in a fixed order. Every thread must participate.
#pragma once

#include "cuda/launch.cuh"

namespace cerl::cuda {

constexpr uint32_t kFullMask = 0xffffffffU;

__device__ __forceinline__ int getLane() {
  return static_cast<int>(threadIdx.x % kWarpSize);
}

__device__ __forceinline__ int getWarp() {
  return static_cast<int>(threadIdx.x / kWarpSize);
}

struct Sum {
  template <typename T>
  __device__ __forceinline__ T operator()(T left, T right) const {
    return left + right;
  }
};

struct Maximum {
  template <typename T>
  __device__ __forceinline__ T operator()(T left, T right) const {
    return max(left, right);
  }
};

struct Minimum {
  template <typename T>
  __device__ __forceinline__ T operator()(T left, T right) const {
    return min(left, right);
  }
};

// Reduces within each aligned group of `lanes` lanes, which must be a power of two.
template <typename T, typename Combine>
__device__ __forceinline__ T reduceLanes(T value, Combine combine, int lanes = kWarpSize) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

// Shared memory for `reduceBlock`.
template <typename T>
struct WarpResults {
  T values[kMaxThreads / kWarpSize];
};

// Also acts as a block barrier.
template <typename T, typename Combine>
__device__ __forceinline__ T reduceBlock(T value, Combine combine, WarpResults<T>& results) {
  value = reduceLanes(value, combine);
  if (getLane() == 0) results.values[getWarp()] = value;
  __syncthreads();
  value = results.values[0];
  for (uint32_t warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, results.values[warp]);
  }
  __syncthreads();
  return value;
}

}  // namespace cerl::cuda
