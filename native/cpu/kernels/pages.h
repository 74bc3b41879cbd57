// KV page layout: one head of kPageTokens tokens, packed for the two attention GEMMs.
#pragma once

#include "cpu/kernels/tile.h"
#include "cpu/memory.h"
#include "model/views.h"

namespace cerl::cpu::CERL_VARIANT {

constexpr int64_t kPageSteps = kPageTokens / kPackFactor;

// Each head of a page has two parts:
//   key part:   [steps, kPageTokens] words, reduced over the head dimension.
//   value part: [kPageSteps, paddedDim] words, reduced over the tokens.
struct PageLayout {
  int64_t steps;
  int64_t paddedDim;

  explicit PageLayout(Heads heads)
      : steps(heads.size / kPackFactor), paddedDim(roundUp(heads.size, kLanes)) {}

  int64_t keyWords() const { return steps * kPageTokens; }
  int64_t valueWords() const { return roundUp(kPageSteps * paddedDim, kCacheLine / sizeof(Word)); }
  int64_t headWords() const { return keyWords() + valueWords(); }
};

// The same part of several pages.
struct PageList {
  const Word* const* pages;
  int64_t count;
  int64_t offset;

  const Word* operator[](int64_t index) const { return pages[index] + offset; }
};

// Pages per attention iteration. Score rows are padded to avoid cache set conflicts.
constexpr int64_t kChunkPages = 16;
constexpr int64_t kScoreStride = (kChunkPages + 2) * kPageTokens;

// scores[row * kScoreStride + token] = dot(left[row], keyPart[token])
void computeScores(const PageLayout& layout, LeftOperand left, int64_t rowCount, PageList keyPart,
                   float* scores);

// sums[row * paddedDim + col] (+)= sum over tokens of left[row][token] * valuePart[token][col]
void accumulateValues(const PageLayout& layout, LeftOperand left, int64_t rowCount,
                      PageList valuePart, float* sums, bool accumulate);

}  // namespace cerl::cpu::CERL_VARIANT
