// Packs a submatrix into the layout that `Tile` reads: `width` words per K step.
#pragma once

#include "cpu/kernels/vectors.h"

namespace cerl::cpu::CERL_VARIANT {

struct SubMatrix {
  const Element* data;
  int64_t stride;
  int64_t rows;
  int64_t cols;
};

// K is the row index of `src`. Fills `steps` steps, zero-padded. kLanes must divide `width`.
inline void packKMajor(SubMatrix src, int64_t steps, int64_t width, Word* dst) {
  const auto packAll = [&](int64_t rows, int64_t cols) CERL_INLINE_LAMBDA {
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t row = step * kPackFactor;
      for (int64_t col = 0; col < width; col += kLanes) {
        const Element* values = src.data + row * src.stride + col;
        Words words = hn::Zero(kWords);
        if (col < cols && row < rows) {
          words = loadBits(values, cols - col);
          if (kPackFactor == 2 && row + 1 < rows) {
            const Words second = loadBits(values + src.stride, cols - col);
            words = words | hn::ShiftLeft<kHalfWordBits>(second);
          }
        }
        hn::StoreU(words, kWords, dst + step * width + col);
      }
    }
  };
  // For interior blocks, constant bounds let the compiler remove the bounds checks.
  constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();
  if (steps * kPackFactor <= src.rows && width <= src.cols) return packAll(kUnbounded, kUnbounded);
  packAll(src.rows, src.cols);
}

// K is the column index of `src`: row r becomes lane r. Lanes from `src.rows` on are zero.
inline void packTransposed(SubMatrix src, int64_t width, Word* dst) {
  const int64_t fullSteps = src.cols / kPackFactor;
  const int64_t steps = divideUp(src.cols, kPackFactor);
  if (src.rows < width || fullSteps < steps) std::fill_n(dst, steps * width, 0);
  for (int64_t row = 0; row < src.rows; ++row) {
    const Element* values = src.data + row * src.stride;
    for (int64_t step = 0; step < fullSteps; ++step) {
      memcpy(dst + step * width + row, values + step * kPackFactor, sizeof(Word));
    }
    if (fullSteps < steps) {
      memcpy(dst + fullSteps * width + row, values + src.cols - 1, sizeof(Element));
    }
  }
}

}  // namespace cerl::cpu::CERL_VARIANT
