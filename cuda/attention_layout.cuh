// Indexing of heads, KV pages and paged attention items.
#pragma once

#include "model/attention_plan.h"
#include "model/views.h"

namespace cerl::cuda {

// The first columns of a query head and of its key and value heads within a row.
struct HeadColumns {
  int query;
  int key;
  int value;

  CERL_HOST_DEVICE HeadColumns(Heads heads, int head)
      : query(head * heads.size),
        key((heads.queries + head / heads.group()) * heads.size),
        value(key + heads.keyValues * heads.size) {}
};

// One layer of a page is [KV heads, 2, kPageTokens, headDim], so each head is contiguous.
template <typename T>
struct PageHead {
  T* keys;  // [kPageTokens, headDim]
  T* values;
};

template <typename T>
CERL_HOST_DEVICE PageHead<T> getPageHead(KvCache cache, int32_t page, int head, int size) {
  T* start = reinterpret_cast<T*>(static_cast<char*>(cache.data) + page * cache.pageStride);
  T* keys = start + head * 2 * kPageTokens * size;
  return {keys, keys + kPageTokens * size};
}

struct PagedAttention {
  Heads heads;
  Matrix input;
  const int32_t* positions;
  KvCache cache;
  AttentionPlan plan;
  Matrix output;
};

// An item has rowCount * heads.group() queries per KV head.
struct ItemQuery {
  int64_t row;
  int head;
  int64_t partial;  // Index into AttentionPlan::partialLogSumExps, if the item writes partials.
};

CERL_HOST_DEVICE ItemQuery getItemQuery(Heads heads, const AttentionItem& item, int kvHead,
                                        int index) {
  const int row = index / heads.group();
  const int head = kvHead * heads.group() + index % heads.group();
  return {item.firstRow + row, head, int64_t{item.firstPartial + row} * heads.queries + head};
}

// Returns the number of leading slots of `run` that are visible at `position`. May be negative.
CERL_HOST_DEVICE int countVisibleSlots(const PageRun& run, int32_t position) {
  const int causalCount = position - run.position + 1;
  return causalCount < run.length ? causalCount : run.length;
}

}  // namespace cerl::cuda
