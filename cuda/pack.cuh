// A thread's contiguous elements of a row: float32 in registers, float32 or bfloat16 in memory.
#pragma once

#include "cuda/ptx.cuh"
#include "model/numbers.h"

namespace cerl::cuda {

// 16 bytes of bfloat16. Every row width is a multiple of kPack.
constexpr int kPack = 8;

template <int Count = kPack>
struct Pack {
  float data[Count];

  __device__ __forceinline__ float& operator[](int index) { return data[index]; }
  __device__ __forceinline__ float operator[](int index) const { return data[index]; }
};

__device__ __forceinline__ float unpackLow(uint32_t pair) {
  return __uint_as_float(pair << 16);
}

__device__ __forceinline__ float unpackHigh(uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000U);
}

template <int Count = kPack>
__device__ __forceinline__ Pack<Count> loadPack(const float* src) {
  constexpr int kWidth = Count < 4 ? Count : 4;
  Pack<Count> pack;
#pragma unroll
  for (int first = 0; first < Count; first += kWidth) {
    const Words<kWidth> words = loadWords<kWidth>(src + first);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack[first + i] = __uint_as_float(words.data[i]);
  }
  return pack;
}

template <int Count = kPack>
__device__ __forceinline__ Pack<Count> loadPack(const Bfloat16* src) {
  Pack<Count> pack;
  if constexpr (Count == 1) {
    pack[0] = toFloat(*src);
  } else {
    const Words<Count / 2> pairs = loadWords<Count / 2>(src);
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      pack[2 * i] = unpackLow(pairs.data[i]);
      pack[2 * i + 1] = unpackHigh(pairs.data[i]);
    }
  }
  return pack;
}

template <int Count>
__device__ __forceinline__ void storePack(float* dst, const Pack<Count>& pack) {
  constexpr int kWidth = Count < 4 ? Count : 4;
#pragma unroll
  for (int first = 0; first < Count; first += kWidth) {
    Words<kWidth> words;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) words.data[i] = __float_as_uint(pack[first + i]);
    storeWords(dst + first, words);
  }
}

template <int Count>
__device__ __forceinline__ void storePack(Bfloat16* dst, const Pack<Count>& pack) {
  if constexpr (Count == 1) {
    *dst = toBfloat16(pack[0]);
  } else {
    Words<Count / 2> pairs;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) pairs.data[i] = packBfloat16(pack[2 * i], pack[2 * i + 1]);
    storeWords(dst, pairs);
  }
}

__device__ __forceinline__ Pack<> operator+(Pack<> left, const Pack<>& right) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) left[i] += right[i];
  return left;
}

__device__ __forceinline__ Pack<> operator-(Pack<> left, const Pack<>& right) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) left[i] -= right[i];
  return left;
}

__device__ __forceinline__ Pack<> operator*(Pack<> left, const Pack<>& right) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) left[i] *= right[i];
  return left;
}

__device__ __forceinline__ Pack<> operator*(Pack<> left, float factor) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) left[i] *= factor;
  return left;
}

__device__ __forceinline__ float dot(const Pack<>& left, const Pack<>& right) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += left[i] * right[i];
  return sum;
}

}  // namespace cerl::cuda
