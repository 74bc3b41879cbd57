// Non-owning views of a back end's memory.
#pragma once

#include "model/numbers.h"

namespace cerl {

// Row-major. A vector is a matrix of one row. An absent matrix has null `data`.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  CERL_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <typename T>
  CERL_HOST_DEVICE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }

  CERL_HOST_DEVICE Matrix slice(int64_t first, int64_t count) const {
    return {static_cast<char*>(data) + first * stride * getElementBytes(dtype), dtype, count, cols,
            stride};
  }

  // Only `copyRows` and the inputs of `linearWeightGradient` accept a column slice.
  CERL_HOST_DEVICE Matrix columns(int64_t first, int64_t count) const {
    return {static_cast<char*>(data) + first * getElementBytes(dtype), dtype, rows, count, stride};
  }

  CERL_HOST_DEVICE int64_t bytes() const { return rows * stride * getElementBytes(dtype); }
};

// The weight of a linear layer, [outputs, inputs], and its back-end-specific packed copy.
struct Weight {
  Matrix values;
  void* packed = nullptr;  // `Backend::getPackedBytes` bytes, filled by `Backend::pack`.
};

// A row contains the query heads, then the key heads, then the value heads. Query head h reads key
// and value head h / group(). Scores are scaled by 1 / sqrt(size).
struct Heads {
  int32_t queries;
  int32_t keyValues;
  int32_t size;

  CERL_HOST_DEVICE int32_t group() const { return queries / keyValues; }
  CERL_HOST_DEVICE int32_t queryWidth() const { return queries * size; }
  CERL_HOST_DEVICE int32_t width() const { return (queries + 2 * keyValues) * size; }
};

constexpr int32_t kPageTokens = 16;

// One layer's keys and values. The layout within a page is back-end-specific. Unwritten slots
// contain zeros or stale keys and values, so they are always finite.
struct KvCache {
  void* data = nullptr;    // This layer's `Backend::pageBytes` bytes of page 0.
  int64_t pageStride = 0;  // Bytes from one page to the next, a multiple of 64.
};

}  // namespace cerl
