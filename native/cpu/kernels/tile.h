// Register-tiled GEMM microkernel, shared by linear layers and attention.
#pragma once

#include "cpu/kernels/vectors.h"

namespace cerl::cpu::CERL_VARIANT {

#ifdef __AVX512BF16__
constexpr bool kSplitsWords = false;
#else
constexpr bool kSplitsWords = kPackFactor == 2;
#endif

// The largest tile whose accumulators and operands fit in the vector registers.
constexpr int kTileRows = kSplitsWords ? 4 : 6;
constexpr int kTileVectors = kLanes == 16 || HWY_ARCH_ARM ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// A step is one word along K. Strides are in words.
struct LeftOperand {
  const Word* data;
  int64_t rowStride;
  int64_t stepStride;

  LeftOperand offsetRows(int64_t row) const {
    return {data + row * rowStride, rowStride, stepStride};
  }
};

CERL_INLINE const Word* asWords(const Element* values) {
  return reinterpret_cast<const Word*>(values);
}

CERL_INLINE void prefetch(const void* address) {
  constexpr int kL2Locality = 2;
  __builtin_prefetch(address, 0, kL2Locality);
}

CERL_INLINE Floats multiplyAdd(Words left, Words right, Floats sum) {
  if constexpr (kPackFactor == 1) {
    return hn::MulAdd(hn::BitCast(kFloats, left), hn::BitCast(kFloats, right), sum);
  } else {
#ifdef __AVX512BF16__
    return Floats{_mm512_dpbf16_ps(sum.raw, reinterpret_cast<__m512bh>(left.raw),
                                   reinterpret_cast<__m512bh>(right.raw))};
#else
    const auto unpackLow = [](Words words) {
      return hn::BitCast(kFloats, hn::ShiftLeft<kHalfWordBits>(words));
    };
    const auto unpackHigh = [](Words words) {
      return hn::BitCast(kFloats, words & hn::Set(kWords, ~Word{0} << kHalfWordBits));
    };
    return hn::MulAdd(unpackHigh(left), unpackHigh(right),
                      hn::MulAdd(unpackLow(left), unpackLow(right), sum));
#endif
  }
}

template <int kRows, int kVectors>
struct Tile {
  Floats sums[kRows][kVectors];

  // Calls body(row, vector, sum) with constant indices, so that the sums stay in registers.
  template <typename Body>
  CERL_INLINE void forEach(const Body& body) {
    CERL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      CERL_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) body(row, vector, sums[row][vector]);
    }
  }

  CERL_INLINE Tile() {
    forEach([](int, int, Floats& sum) CERL_INLINE_LAMBDA { sum = setZero(); });
  }

  // Accumulates one K step and advances `left`. right(vector) returns that vector's address.
  template <typename Right>
  CERL_INLINE void addStep(LeftOperand& left, const Right& right) {
    Words columns[kVectors];
    CERL_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      columns[vector] = hn::LoadU(kWords, right(vector));
    }
    CERL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Word word;
      memcpy(&word, left.data + row * left.rowStride, sizeof word);
      const Words broadcast = hn::Set(kWords, word);
      CERL_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = multiplyAdd(broadcast, columns[vector], sums[row][vector]);
      }
    }
    left.data += left.stepStride;
  }
};

// Calls body.operator()<rows, vectors>().
template <int kRows = kTileRows, int kVectors = kTileVectors, typename Body>
CERL_INLINE void dispatchTileShape(int64_t rows, int64_t vectors, const Body& body) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return dispatchTileShape<kRows, kVectors - 1>(rows, vectors, body);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return dispatchTileShape<kRows - 1, kVectors>(rows, kVectors, body);
  }
  body.template operator()<kRows, kVectors>();
}

// Splits the remaining rows evenly between the last two tiles, because short tiles are slow.
CERL_INLINE int64_t getTileHeight(int64_t remaining) {
  if (remaining <= kTileRows) return remaining;
  return remaining < 2 * kTileRows ? (remaining + 1) / 2 : kTileRows;
}

}  // namespace cerl::cpu::CERL_VARIANT
