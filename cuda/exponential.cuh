// Exponentials, computed with the hardware's base-2 instruction.
#pragma once

#include <cmath>

#include "cuda/ptx.cuh"
#include "model/numbers.h"

namespace cerl::cuda {

constexpr float kLog2E = 1.44269504088896340736f;

// The maximum and log-sum-exp of an empty set. It is finite so that kLogZero - kLogZero is not NaN,
// and its softmax weight relative to any real score is exactly 0.
constexpr float kLogZero = -1e30f;

__device__ __forceinline__ float fastExp(float exponent) {
  return fastExp2(exponent * kLog2E);
}

__device__ __forceinline__ float computeSigmoid(float value) {
  return __fdividef(1.0f, 1.0f + fastExp(-value));
}

// Attention scores and log-sum-exps are in base 2: score = dot(query, key) * getScoreScale().
CERL_HOST_DEVICE float getScoreScale(int headDim) {
  return kLog2E / sqrtf(static_cast<float>(headDim));
}

}  // namespace cerl::cuda
