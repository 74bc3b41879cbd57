#include "cpu/kernels/pages.h"

#include <bit>

namespace cerl::cpu::CERL_VARIANT {
namespace {

constexpr unsigned kSumsInFlight = kTileRows * kTileVectors * 2 / 3;

// A tile with few rows is memory-bound, so it prefetches the next part of the page.
template <int kRows>
CERL_INLINE const Word* prefetchNext(const Word* words, int64_t partWords) {
  if constexpr (kRows < kTileRows - 1) prefetch(words + partWords);
  return words;
}

template <int kRows, int kVectors>
[[gnu::noinline]] void computeScoreTile(LeftOperand left, int64_t steps, const Word* const* columns,
                                        float* scores) {
  Tile<kRows, kVectors> tile;
  for (int64_t step = 0; step < steps; ++step) {
    tile.addStep(left, [&](int vector) {
      return prefetchNext<kRows>(columns[vector] + step * kPageTokens, steps * kPageTokens);
    });
  }
  tile.forEach([&](int row, int vector, Floats& sum) CERL_INLINE_LAMBDA {
    store(sum, scores + row * kScoreStride + vector * kLanes);
  });
}

template <int kRows, int kVectors>
[[gnu::noinline]] void accumulateTile(LeftOperand left, const PageList& valuePart, int64_t width,
                                      float* sums, bool accumulate) {
  // Interleave several accumulators to hide the FMA latency of a small tile.
  constexpr int kCopies = std::clamp<int>(std::bit_floor(kSumsInFlight / (kRows * kVectors)), 1, 4);
  Tile<kRows, kVectors> tiles[kCopies];
  for (int64_t page = 0; page < valuePart.count; ++page) {
    const Word* right = valuePart[page];
#pragma GCC unroll 1
    for (int64_t step = 0; step < kPageSteps; step += kCopies) {
      CERL_UNROLL
      for (int copy = 0; copy < kCopies; ++copy, right += width) {
        tiles[copy].addStep(left, [&](int vector) {
          return prefetchNext<kRows>(right + vector * kLanes, kPageSteps * width);
        });
      }
    }
  }
  tiles[0].forEach([&](int row, int vector, Floats& sum) CERL_INLINE_LAMBDA {
    CERL_UNROLL
    for (int copy = 1; copy < kCopies; ++copy) sum += tiles[copy].sums[row][vector];
    float* dst = sums + row * width + vector * kLanes;
    store(accumulate ? sum + load(dst) : sum, dst);
  });
}

}  // namespace

void computeScores(const PageLayout& layout, LeftOperand left, int64_t rowCount, PageList keyPart,
                   float* scores) {
  const int64_t tokenCount = keyPart.count * kPageTokens;
  for (int64_t first = 0; first < tokenCount; first += kTileColumns) {
    const int64_t vectorCount = std::min(kTileColumns, tokenCount - first) / kLanes;
    const Word* columns[kTileVectors];
    for (int64_t vector = 0; vector < vectorCount; ++vector) {
      const int64_t token = first + vector * kLanes;
      columns[vector] = keyPart[token / kPageTokens] + token % kPageTokens;
    }
    for (int64_t row = 0, height; row < rowCount; row += height) {
      height = getTileHeight(rowCount - row);
      dispatchTileShape(height, vectorCount, [&]<int kRows, int kVectors>() {
        computeScoreTile<kRows, kVectors>(left.offsetRows(row), layout.steps, columns,
                                          scores + row * kScoreStride + first);
      });
    }
  }
}

void accumulateValues(const PageLayout& layout, LeftOperand left, int64_t rowCount,
                      PageList valuePart, float* sums, bool accumulate) {
  const int64_t width = layout.paddedDim;
  for (int64_t first = 0; first < width; first += kTileColumns, valuePart.offset += kTileColumns) {
    for (int64_t row = 0, height; row < rowCount; row += height) {
      height = getTileHeight(rowCount - row);
      dispatchTileShape(height, (width - first) / kLanes, [&]<int kRows, int kVectors>() {
        accumulateTile<kRows, kVectors>(left.offsetRows(row), valuePart, width,
                                        sums + row * width + first, accumulate);
      });
    }
  }
}

}  // namespace cerl::cpu::CERL_VARIANT
