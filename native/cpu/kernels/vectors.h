// The compute dtype of this build (`Element`), and float32 SIMD operations on it.
#pragma once

#include <hwy/highway.h>

#include <algorithm>
#include <limits>
#include <numbers>
#include <type_traits>

#include "model/numbers.h"

#define CERL_INLINE [[gnu::always_inline]] inline
#define CERL_INLINE_LAMBDA __attribute__((always_inline))
#define CERL_UNROLL _Pragma("GCC unroll 16")

namespace cerl::cpu::CERL_VARIANT {

namespace hn = hwy::HWY_NAMESPACE;

using Element = CERL_COMPUTE_DTYPE;

// The operand of one lane: one float32, or two bfloat16 values that are adjacent along K.
using Word = uint32_t;
constexpr int64_t kPackFactor = sizeof(Word) / sizeof(Element);
constexpr int kHalfWordBits = 16;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr hn::Rebind<uint16_t, decltype(kFloats)> kHalves;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Halves = hn::Vec<decltype(kHalves)>;
using Mask = hn::Mask<decltype(kFloats)>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = std::numbers::log2e_v<float>;

CERL_INLINE Floats splat(float value) {
  return hn::Set(kFloats, value);
}

CERL_INLINE Floats setZero() {
  return hn::Zero(kFloats);
}

CERL_INLINE float reduceSum(Floats values) {
  return hn::GetLane(hn::SumOfLanes(kFloats, values));
}

CERL_INLINE float reduceMax(Floats values) {
  return hn::GetLane(hn::MaxOfLanes(kFloats, values));
}

// Loads `count` lanes and zeroes the rest, without accessing memory beyond them.
template <typename Tag>
CERL_INLINE hn::Vec<Tag> loadLanes(Tag tag, const hn::TFromD<Tag>* src, int64_t count) {
  if (count >= kLanes) return hn::LoadU(tag, src);
#ifndef __AVX512F__
  hn::TFromD<Tag> lanes[kLanes] = {};
  memcpy(lanes, src, static_cast<uint8_t>(count) * sizeof *src);
  return hn::LoadU(tag, lanes);
#else
  // A masked load stalls on any store within its full width. RoPE often loads half a vector.
  if (2 * count == kLanes) return hn::ZeroExtendVector(tag, hn::LoadU(hn::Half<Tag>(), src));
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, src);
#endif
}

template <typename Tag>
CERL_INLINE void storeLanes(Tag tag, hn::Vec<Tag> values, hn::TFromD<Tag>* dst, int64_t count) {
  if (count >= kLanes) return hn::StoreU(values, tag, dst);
#ifndef __AVX512F__
  hn::TFromD<Tag> lanes[kLanes];
  hn::StoreU(values, tag, lanes);
  memcpy(dst, lanes, static_cast<uint8_t>(count) * sizeof *dst);
#else
  if (2 * count == kLanes) return hn::StoreU(hn::LowerHalf(values), hn::Half<Tag>(), dst);
  // Highway has BlendedStore only from 0.17.
  if constexpr (sizeof *dst == sizeof(Word)) {
    _mm512_mask_storeu_epi32(dst, hn::FirstN(tag, count).raw, hn::BitCast(kWords, values).raw);
  } else {
    _mm256_mask_storeu_epi16(dst, hn::FirstN(tag, count).raw, values.raw);
  }
#endif
}

// Loads each element's bits, zero-extended to its lane.
CERL_INLINE Words loadBits(const float* src, int64_t count) {
  return hn::BitCast(kWords, loadLanes(kFloats, src, count));
}

CERL_INLINE Words loadBits(const Bfloat16* src, int64_t count) {
  return hn::PromoteTo(kWords, loadLanes(kHalves, &src->bits, count));
}

CERL_INLINE Floats load(const float* src, int64_t count = kLanes) {
  return loadLanes(kFloats, src, count);
}

CERL_INLINE Floats load(const Bfloat16* src, int64_t count = kLanes) {
  return hn::BitCast(kFloats, hn::ShiftLeft<kHalfWordBits>(loadBits(src, count)));
}

// Rounds like `toBfloat16`. Some Highway versions truncate instead.
CERL_INLINE Halves roundToBfloat16(Floats values) {
#ifdef __AVX512BF16__
  return Halves{reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(values.raw))};
#else
  constexpr Word kQuietNan = 0x7fc00000;
  constexpr Word kRoundingBias = 0x7fff;
  const Words bits = hn::IfThenElse(hn::RebindMask(kWords, values == values),
                                    hn::BitCast(kWords, values), hn::Set(kWords, kQuietNan));
  const Words odd = hn::ShiftRight<kHalfWordBits>(bits) & hn::Set(kWords, 1);
  const Words rounded = hn::ShiftRight<kHalfWordBits>(bits + hn::Set(kWords, kRoundingBias) + odd);
  return hn::DemoteTo(kHalves, hn::BitCast(kIntegers, rounded));
#endif
}

CERL_INLINE void store(Floats values, float* dst, int64_t count = kLanes) {
  storeLanes(kFloats, values, dst, count);
}

CERL_INLINE void store(Floats values, Bfloat16* dst, int64_t count = kLanes) {
  storeLanes(kHalves, roundToBfloat16(values), &dst->bits, count);
}

CERL_INLINE void addInPlace(Floats values, float* dst, int64_t count = kLanes) {
  store(load(dst, count) + values, dst, count);
}

template <typename T>
CERL_INLINE T fromFloat(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return toBfloat16(value);
  }
}

// Calls body(index, count) per vector of an array. `count` is kLanes except for the remainder.
template <typename Body>
CERL_INLINE void forEachVector(int64_t size, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, kLanes);
  if (index < size) body(index, size - index);
}

// fastExp2 has relative error under 3e-7 up to kMaxExponent, flushes subnormals and propagates NaN.
constexpr float kMaxExponent = 126;

CERL_INLINE Floats fastExp2(Floats x) {
  constexpr int kFractionBits = 23;
  constexpr int kExponentBias = 127;
  constexpr int kDegree = 6;
  constexpr auto kTaylor = [] {
    struct {
      float terms[kDegree + 1] = {1};
    } series;
    for (int power = 1; power <= kDegree; ++power) {
      series.terms[power] = series.terms[power - 1] * std::numbers::ln2 / power;
    }
    return series;
  }();

  // Adding `magic` rounds to an integer and leaves the biased exponent in the low bits.
  const Floats magic = splat(1.5f * (1 << kFractionBits) + kExponentBias);
  const Floats shifted = x + magic;
  const Floats fraction = x - (shifted - magic);
  Floats result = splat(kTaylor.terms[kDegree]);
  CERL_UNROLL
  for (int power = kDegree - 1; power >= 0; --power) {
    result = hn::MulAdd(result, fraction, splat(kTaylor.terms[power]));
  }
  const Words exponentBits = hn::ShiftLeft<kFractionBits>(hn::BitCast(kWords, shifted));
  return hn::IfThenZeroElse(x < splat(1 - kMaxExponent),
                            result * hn::BitCast(kFloats, exponentBits));
}

}  // namespace cerl::cpu::CERL_VARIANT
