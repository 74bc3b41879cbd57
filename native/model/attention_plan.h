// The work list of paged attention. TypeScript builds it and the back ends execute it.
#pragma once

#include "model/numbers.h"

namespace cerl {

// The first `length` slots of `page` contain the keys at `position`, `position + 1` and so on. A
// key is visible to a row if its position is at most the row's.
struct PageRun {
  int32_t page;
  int32_t length;
  int32_t position;
};

// Adjacent rows that attend to the same page runs, which are read once for all rows.
struct AttentionItem {
  int32_t firstRow;
  int32_t rowCount;  // At most max(1, DeviceInfo::attentionTile / Heads::group()).
  int32_t firstRun;
  int32_t runCount;
  // Row firstRow + r writes partial firstPartial + r, which is then merged by log-sum-exp. With
  // kNoPartial, the item covers all keys of its rows and writes their output directly.
  int32_t firstPartial;
};

constexpr int32_t kNoPartial = -1;

// All pointers are to device memory, so that one captured graph is valid for any tree.
struct AttentionPlan {
  const int32_t* itemCount;
  const AttentionItem* items;
  const PageRun* runs;
  // Row r merges the partials merges[mergeStarts[r] .. mergeStarts[r + 1]) in order. The output of
  // a row with no partials is not modified.
  const int32_t* mergeStarts;
  const int32_t* merges;
  float* partialOutputs;     // [partials, query heads, head dim]
  float* partialLogSumExps;  // [partials, query heads]
};

}  // namespace cerl
