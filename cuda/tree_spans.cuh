// A packed tree in spans of kAttentionTile rows, and block-sparse iteration over the visible spans.
#pragma once

#include "cuda/attention_layout.cuh"
#include "cuda/tiles.cuh"

namespace cerl::cuda {

// The range of TreeAttention::ends over one span. Padding rows count as 0.
struct SpanEnds {
  int32_t minEnd;
  int32_t maxEnd;
};

CERL_HOST_DEVICE int countSpans(const TreeAttention& attention) {
  return static_cast<int>(divideUp(attention.input.rows, kAttentionTile));
}

void computeSpanEnds(cudaStream_t stream, const TreeAttention& attention, SpanEnds* spans);

__device__ __forceinline__ int getKeyEnd(const TreeAttention& attention, int key) {
  return key < attention.input.rows ? attention.ends[key] : 0;
}

// This warp's 16 rows of a span.
struct WarpRows {
  int first;  // A valid row even when `count` is not positive.
  int count;

  __device__ __forceinline__ WarpRows(const TreeAttention& attention, int span) {
    const int rows = static_cast<int>(attention.input.rows);
    const int unclamped = span * kAttentionTile + rereadThreadIndex() / kWarpSize * kTileRows;
    first = min(unclamped, rows - 1);
    count = rows - unclamped;
  }

  // Clamped to the last valid row.
  __device__ __forceinline__ int getRow(int half) const {
    return first + max(min(getLaneRow(half), count - 1), 0);
  }

  template <int HeadDim>
  __device__ __forceinline__ void copy(Matrix src, int column, Tile<HeadDim>* tiles) const {
    tiles[getWarp()].copyFrom(src.row<Bfloat16>(first) + column, src.stride, count);
  }

  template <int HeadDim>
  __device__ __forceinline__ void load(Matrix src, int column, RegisterTile<HeadDim>& tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tile.loadRow(half, src.row<Bfloat16>(getRow(half)) + column);
  }

  template <int HeadDim>
  __device__ __forceinline__ void store(const Accum<HeadDim>& sums, Tile<HeadDim>* staging,
                                        Matrix dst, int column) const {
    storeRows(sums, staging[getWarp()], dst.row<Bfloat16>(first) + column, dst.stride, count);
  }
};

template <int HeadDim>
__device__ __forceinline__ void startKeyValueCopy(const TreeAttention& attention, int span,
                                                  int queryHead, KeyValueStage<HeadDim>& stage) {
  const HeadColumns offsets(attention.heads, queryHead);
  const WarpRows rows(attention, span);
  rows.copy(attention.input, offsets.key, stage.keys);
  rows.copy(attention.input, offsets.value, stage.values);
}

// One span of one query head per block. Later spans attend to more keys, so they run first.
struct QueryBlock {
  int span;
  int head;

  __device__ __forceinline__ explicit QueryBlock(const TreeAttention& attention)
      : span(countSpans(attention) - 1 - blockIdx.x / attention.heads.queries),
        head(blockIdx.x % attention.heads.queries) {}
};

// Returns the first span from `start` on that is visible to `querySpan`, or max(start, querySpan).
__device__ __forceinline__ int findVisibleSpan(const SpanEnds* spans, int start, int querySpan) {
  for (int first = start; first < querySpan; first += kWarpSize) {
    const int span = first + getLane();
    const bool visible = span < querySpan && spans[span].maxEnd > querySpan * kAttentionTile;
    const uint32_t lanes = __ballot_sync(kFullMask, visible);
    if (lanes) return first + __ffs(static_cast<int>(lanes)) - 1;
  }
  return max(start, querySpan);
}

// Calls body(dots, keys, values) per KeyCount keys. `dots` holds dot(query, key), or -infinity for
// a masked key. The caller may reuse `stages` after this returns.
template <int KeyCount, int HeadDim, typename Body>
__device__ __forceinline__ void forEachVisibleKeys(const TreeAttention& attention,
                                                   const SpanEnds* spans, QueryBlock block,
                                                   KeyValueStage<HeadDim>* stages, Body body) {
  int span = findVisibleSpan(spans, 0, block.span);
  startKeyValueCopy(attention, span, block.head, stages[0]);
  RegisterTile<HeadDim> queries;
  WarpRows(attention, block.span).load(attention.input, block.head * HeadDim, queries);
  const int firstQuery = block.span * kAttentionTile + getWarp() * kTileRows;

  for (int stage = 0; span <= block.span; stage ^= 1) {
    const int next = findVisibleSpan(spans, span + 1, block.span);
    const bool isUnmasked = span < block.span && spans[span].minEnd >= firstQuery + kTileRows;
    waitForCopies();
    __syncthreads();
    if (next <= block.span) startKeyValueCopy(attention, next, block.head, stages[stage ^ 1]);
#pragma unroll 1
    for (int tile = 0; tile < kAttentionWarps; tile += KeyCount / kTileRows) {
      const int firstKey = span * kAttentionTile + tile * kTileRows;
      if (firstKey > firstQuery) break;
      Accum<KeyCount> dots = computeDots<KeyCount>(queries, stages[stage].keys + tile);
      if (!isUnmasked) {
        dots.forEach([&](float& dot, int half, int column) {
          const int key = firstKey + column;
          const int query = firstQuery + getLaneRow(half);
          if (query >= getKeyEnd(attention, key) || key > query) dot = -INFINITY;
        });
      }
      body(dots, stages[stage].keys + tile, stages[stage].values + tile);
    }
    span = next;
  }
  __syncthreads();
}

}  // namespace cerl::cuda
