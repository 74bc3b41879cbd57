// Numeric types shared by host and device code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define CERL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CERL_HOST_DEVICE inline
#endif

namespace cerl {

enum class Dtype { float32, bfloat16 };

struct Bfloat16 {
  uint16_t bits;
};

CERL_HOST_DEVICE int64_t getElementBytes(Dtype dtype) {
  return dtype == Dtype::float32 ? sizeof(float) : sizeof(Bfloat16);
}

CERL_HOST_DEVICE int64_t divideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

CERL_HOST_DEVICE int64_t roundUp(int64_t value, int64_t multiple) {
  return divideUp(value, multiple) * multiple;
}

CERL_HOST_DEVICE float toFloat(float value) {
  return value;
}

CERL_HOST_DEVICE float toFloat(Bfloat16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

// Rounds to nearest, ties to even. Preserves NaN.
CERL_HOST_DEVICE Bfloat16 toBfloat16(float value) {
  constexpr uint16_t kQuietNan = 0x7fc0;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return {value != value ? kQuietNan : static_cast<uint16_t>(rounded >> 16)};
}

}  // namespace cerl
