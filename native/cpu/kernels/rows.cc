// Row-wise copy, accumulation, scaling and bias.
#include "cpu/kernels/reduce.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

// Calls body(values) with a pointer to the row, typed by `matrix.dtype`.
template <typename Body>
CERL_INLINE void visitRow(Matrix matrix, int64_t row, const Body& body) {
  if (matrix.dtype == Dtype::float32) return body(matrix.row<float>(row));
  body(matrix.row<Bfloat16>(row));
}

int64_t getRowIndex(const int32_t* rows, int64_t index) {
  return rows ? rows[index] : index;
}

template <typename Src, typename Dst>
void convertRow(const Src* src, Dst* dst, int64_t width) {
  if constexpr (std::is_same_v<Src, Dst>) {
    memmove(dst, src, width * sizeof(Dst));
  } else {
    for (int64_t col = 0; col < width; ++col) dst[col] = fromFloat<Dst>(toFloat(src[col]));
  }
}

}  // namespace

void CpuBackend::copyRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows,
                          int64_t count) {
  context_.pool.forEach(count, src.cols * kElementCost, [&](int64_t index, int) {
    const int64_t srcRow = getRowIndex(srcRows, index);
    const int64_t dstRow = getRowIndex(dstRows, index);
    if (srcRow < 0 || dstRow < 0) return;
    visitRow(src, srcRow, [&](const auto* source) {
      visitRow(dst, dstRow, [&](auto* target) { convertRow(source, target, src.cols); });
    });
  });
}

void CpuBackend::addRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows) {
  // `dstRows` is sorted. The first entry of each destination accumulates all of its entries.
  context_.pool.forEach(src.rows, src.cols * kElementCost, [&](int64_t first, int) {
    const int64_t dstRow = getRowIndex(dstRows, first);
    if (dstRow < 0 || (first > 0 && getRowIndex(dstRows, first - 1) == dstRow)) return;
    for (int64_t index = first; index < src.rows && getRowIndex(dstRows, index) == dstRow;
         ++index) {
      if (getRowIndex(srcRows, index) < 0) continue;
      visitRow(src, getRowIndex(srcRows, index),
               [&](const auto* source) { addRow(source, dst.row<float>(dstRow), src.cols); });
    }
  });
}

void CpuBackend::scale(Matrix values, float factor) {
  context_.pool.forEach(values.rows, values.cols * kElementCost, [&](int64_t row, int) {
    Element* first = values.row<Element>(row);
    forEachVector(values.cols, [&](int64_t col, int64_t count) {
      store(load(first + col, count) * splat(factor), first + col, count);
    });
  });
}

void CpuBackend::addBias(Matrix bias, Matrix output) {
  context_.pool.forEach(output.rows, output.cols * kElementCost, [&](int64_t row, int) {
    visitRow(output, row, [&](auto* values) { addRow(bias.row<Element>(0), values, output.cols); });
  });
}

void CpuBackend::biasGradient(Matrix outputGradient, Matrix biasGradient) {
  const int64_t width = outputGradient.cols;
  const float* totals = reduceRows(
      beginOperation(), outputGradient.rows, width, width * kElementCost,
      [&](int64_t row, float* sums) {
        visitRow(outputGradient, row, [&](const auto* values) { addRow(values, sums, width); });
      });
  addRow(totals, biasGradient.row<float>(0), width);
}

}  // namespace cerl::cpu::CERL_VARIANT
