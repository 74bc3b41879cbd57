// Online softmax of adjacent rows over a list of pages. Log-sum-exps are in base 2.
#pragma once

#include <cmath>

#include "cpu/kernels/backend.h"
#include "cpu/kernels/pages.h"

namespace cerl::cpu::CERL_VARIANT {

inline float getScoreScale(Heads heads) {
  return kLog2E / std::sqrt(static_cast<float>(heads.size));
}

// Small heads are processed together in each stage, to overlap their latencies.
inline int64_t getKvHeadsPerBlock(Heads heads) {
  constexpr int32_t kMaxSmallHeadDim = 32;
  return heads.size <= kMaxSmallHeadDim ? heads.keyValues : 1;
}

// Per-thread buffers of a QueryBlock. A query is one head of one row.
struct QueryScratch {
  PerThread<Element> queries;  // [queries, headDim]
  PerThread<float> scores;     // [queries, kScoreStride]
  PerThread<Element> weights;  // [queries, kScoreStride]
  PerThread<float> sums;       // [queries, paddedDim]
  PerThread<float> rowMax;     // [queries]
  PerThread<float> rowSum;     // [queries, kLanes]

  QueryScratch(Context& context, Heads heads, int64_t maxRowCount) {
    const int64_t count = maxRowCount * heads.group() * getKvHeadsPerBlock(heads);
    queries = context.allocatePerThread<Element>(count * heads.size);
    scores = context.allocatePerThread<float>(count * kScoreStride);
    weights = context.allocatePerThread<Element>(count * kScoreStride);
    sums = context.allocatePerThread<float>(count * PageLayout(heads).paddedDim);
    rowMax = context.allocatePerThread<float>(count);
    rowSum = context.allocatePerThread<float>(count * kLanes);
  }
};

class QueryBlock {
 public:
  // Covers all rows of `input`, for getKvHeadsPerBlock(heads) KV heads starting at `firstKvHead`.
  QueryBlock(const QueryScratch& scratch, int thread, Heads heads, Matrix input,
             int64_t firstKvHead)
      : layout_(heads),
        headDim_(heads.size),
        scale_(getScoreScale(heads)),
        rowCount_(input.rows),
        groupSize_(heads.group()),
        firstKvHead_(firstKvHead),
        kvHeadCount_(getKvHeadsPerBlock(heads)),
        queries_(scratch.queries[thread]),
        scores_(scratch.scores[thread]),
        weights_(scratch.weights[thread]),
        sums_(scratch.sums[thread]),
        rowMax_(scratch.rowMax[thread]),
        rowSum_(scratch.rowSum[thread]) {
    forEachQuery([&](int64_t query, int64_t row, int64_t head) {
      const Word* src = asWords(input.row<Element>(row) + head * headDim_);
      Word* dst = reinterpret_cast<Word*>(queries_ + query * headDim_);
      forEachVector(layout_.steps, [&](int64_t step, int64_t count) {
        storeLanes(kWords, loadLanes(kWords, src + step, count), dst + step, count);
      });
    });
  }

  // `count` is at most kChunkPages. getMask(row, page, token) returns the mask of one key vector.
  template <typename Visible>
  void addPages(const Word* const* pages, int64_t count, const Visible& getMask) {
    const int64_t groupQueries = rowCount_ * groupSize_;
    for (int64_t index = 0; index < kvHeadCount_; ++index) {
      const int64_t query = index * groupQueries;
      computeScores(layout_, {asWords(queries_ + query * headDim_), layout_.steps, 1}, groupQueries,
                    {pages, count, getHeadOffset(index)}, scores_ + query * kScoreStride);
    }
    forEachQuery([&](int64_t query, int64_t row, int64_t) CERL_INLINE_LAMBDA {
      float* scores = scores_ + query * kScoreStride;
      Floats maximum = splat(started_ ? rowMax_[query] : std::numeric_limits<float>::lowest());
      for (int64_t page = 0; page < count; ++page) {
        for (int64_t token = 0; token < kPageTokens; token += kLanes, scores += kLanes) {
          const Floats score =
              hn::IfThenElse(getMask(row, page, token), load(scores), splat(-kInfinity));
          store(score, scores);
          maximum = hn::Max(maximum, score);
        }
      }
      updateRowMax(query, reduceMax(maximum));
    });
    for (int64_t query = 0; query < kvHeadCount_ * groupQueries; ++query)
      computeWeights(query, count);
    for (int64_t index = 0; index < kvHeadCount_; ++index) {
      const int64_t query = index * groupQueries;
      const LeftOperand weights{asWords(weights_ + query * kScoreStride),
                                kScoreStride / kPackFactor, 1};
      accumulateValues(layout_, weights, groupQueries,
                       {pages, count, getHeadOffset(index) + layout_.keyWords()},
                       sums_ + query * layout_.paddedDim, started_);
    }
    started_ = true;
  }

  // Writes `outputs` [rows, queryWidth] and, if not null, `logSumExps` [rows, query heads]. A fully
  // masked query gets zeros and a log-sum-exp of -infinity.
  template <typename T>
  void writeOutput(Heads heads, T* outputs, float* logSumExps) const {
    forEachQuery([&](int64_t query, int64_t row, int64_t head) {
      const float total = started_ ? reduceSum(load(rowSum_ + query * kLanes)) : 0;
      const int64_t slot = row * heads.queries + head;
      if (logSumExps)
        logSumExps[slot] = total == 0 ? -kInfinity : rowMax_[query] * scale_ + std::log2(total);
      const float* sums = sums_ + query * layout_.paddedDim;
      forEachVector(headDim_, [&](int64_t col, int64_t count) {
        const Floats mean = total == 0 ? setZero() : load(sums + col) * splat(1 / total);
        store(mean, outputs + slot * headDim_ + col, count);
      });
    });
  }

 private:
  // Calls body(query, row, query head).
  template <typename Body>
  CERL_INLINE void forEachQuery(const Body& body) const {
    const int64_t rowCount = rowCount_;
    const int64_t end = (firstKvHead_ + kvHeadCount_) * groupSize_;
    for (int64_t head = firstKvHead_ * groupSize_, query = 0; head < end; ++head) {
      for (int64_t row = 0; row < rowCount; ++row) body(query++, row, head);
    }
  }

  int64_t getHeadOffset(int64_t index) const {
    return (firstKvHead_ + index) * layout_.headWords();
  }

  CERL_INLINE void updateRowMax(int64_t query, float maximum) {
    float* total = rowSum_ + query * kLanes;
    if (!started_) {
      store(setZero(), total);
    } else {
      const Floats factor = fastExp2(splat((rowMax_[query] - maximum) * scale_));
      store(load(total) * factor, total);
      float* sums = sums_ + query * layout_.paddedDim;
      for (int64_t col = 0; col < layout_.paddedDim; col += kLanes) {
        store(load(sums + col) * factor, sums + col);
      }
    }
    rowMax_[query] = maximum;
  }

  CERL_INLINE void computeWeights(int64_t query, int64_t pageCount) {
    const float* scores = scores_ + query * kScoreStride;
    Element* weights = weights_ + query * kScoreStride;
    const Floats maximum = splat(rowMax_[query]);
    const Floats scale = splat(scale_);
    Floats total = setZero();
    for (int64_t token = 0; token < pageCount * kPageTokens; token += kLanes) {
      const Floats weight = fastExp2((load(scores + token) - maximum) * scale);
      store(weight, weights + token);
      total += weight;
    }
    addInPlace(total, rowSum_ + query * kLanes);
  }

  const PageLayout layout_;
  const int64_t headDim_;
  const float scale_;
  const int64_t rowCount_;
  const int64_t groupSize_;
  const int64_t firstKvHead_;
  const int64_t kvHeadCount_;
  Element* const queries_;
  float* const scores_;
  Element* const weights_;
  float* const sums_;
  float* const rowMax_;  // Before scaling.
  float* const rowSum_;
  bool started_ = false;
};

// Cost of one query head attending to one page.
inline double estimatePageCost(Heads heads) {
  return kPageTokens * (2 * heads.size * kMultiplyCost + 2 * kExponentialCost);
}

}  // namespace cerl::cpu::CERL_VARIANT
