// Reductions. The summation order is independent of the thread count.
#pragma once

#include <cmath>

#include "cpu/kernels/backend.h"

namespace cerl::cpu::CERL_VARIANT {

// Calls body(row, sums) per row to accumulate into `width` floats. Returns the column totals.
template <typename Body>
const float* reduceRows(Context& context, int64_t rowCount, int64_t width, double rowCost,
                        const Body& body) {
  constexpr int64_t kMinRowsPerTask = 16;
  const int64_t taskRows = std::max(kMinRowsPerTask, ThreadPool::getGrainSize(rowCost));
  const int64_t taskCount = divideUp(rowCount, taskRows);
  const int64_t stride = roundUp(width, kCacheLine);
  float* partials = context.scratch.allocate<float>(taskCount * stride);
  context.pool.runTasks(taskCount, rowCount * rowCost, [&](int64_t task, int) {
    float* sums = partials + task * stride;
    std::fill_n(sums, width, 0.0f);
    for (int64_t row = task * taskRows; row < std::min(rowCount, (task + 1) * taskRows); ++row)
      body(row, sums);
  });
  for (int64_t task = 1; task < taskCount; ++task) {
    for (int64_t col = 0; col < width; ++col) partials[col] += partials[task * stride + col];
  }
  return partials;
}

template <typename Src, typename Dst>
CERL_INLINE void addRow(const Src* src, Dst* dst, int64_t width) {
  forEachVector(width, [&](int64_t col, int64_t count) {
    store(load(dst + col, count) + load(src + col, count), dst + col, count);
  });
}

template <typename T>
CERL_INLINE float computeInverseRms(const T* values, int64_t width, float epsilon) {
  Floats squares = setZero();
  forEachVector(width, [&](int64_t col, int64_t count) {
    const Floats value = load(values + col, count);
    squares = hn::MulAdd(value, value, squares);
  });
  return 1 / std::sqrt(reduceSum(squares) / width + epsilon);
}

}  // namespace cerl::cpu::CERL_VARIANT
