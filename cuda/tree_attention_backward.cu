// The backward pass of tree attention. One kernel computes dQ by iterating over keys, and another
// computes dK and dV by iterating over queries. Both recompute the softmax weights: seven GEMMs
// instead of five, in exchange for a fixed summation order without float atomics.
#include "cuda/exponential.cuh"
#include "cuda/naive_attention.h"
#include "cuda/tree_spans.cuh"

namespace cerl::cuda {
namespace {

// The dK/dV kernel holds two accumulators, so more queries per step would spill registers.
constexpr int kMaxQueriesPerStep = 32;

struct alignas(8) QueryStats {
  float logSumExp;
  float delta;  // dot(output, outputGradient)
};

struct BackwardParams {
  TreeAttention attention;
  Matrix outputGradient;
  Matrix inputGradient;
  QueryStats* stats;  // [query heads, padded rows]: written by the dQ kernel, read by dK/dV.
  SpanEnds* spans;
  int32_t* order;  // Span indices, by descending number of attending query spans.

  __device__ __forceinline__ QueryStats* getStats(int head, int span) const {
    return stats + (int64_t{head} * countSpans(attention) + span) * kAttentionTile;
  }
};

template <int HeadDim>
__device__ __forceinline__ void scaleToDotGradient(Accum<HeadDim>& sums) {
  sums.forEach([](float& value, int, int) { value *= getScoreScale(HeadDim) / kLog2E; });
}

template <int HeadDim>
__device__ __forceinline__ float computeRowDot(const RegisterTile<HeadDim>& left,
                                               const RegisterTile<HeadDim>& right, int half) {
  float sum = 0;
#pragma unroll
  for (int index = 0; index < HeadDim / kPack; ++index) {
    const uint32_t first = left.steps[index / 2].data[index % 2 * 2 + half];
    const uint32_t second = right.steps[index / 2].data[index % 2 * 2 + half];
    sum += unpackLow(first) * unpackLow(second) + unpackHigh(first) * unpackHigh(second);
  }
  return reduceLanes(sum, Sum{}, kLanesPerRow);
}

template <int HeadDim, int MaxRows>
__global__ void __launch_bounds__(kAttentionThreads, kBackwardBlocksPerSm)
    queryGradientKernel(BackwardParams params) {
#if __CUDA_ARCH__ >= 1200
  // A step of 64 keys of the largest head would spill registers on this architecture.
  constexpr int Rows = HeadDim == kMaxHeadDim && MaxRows > 32 ? 32 : MaxRows;
#else
  constexpr int Rows = MaxRows;
#endif
  KeyValueStage<HeadDim>* stages = getShared<KeyValueStages<HeadDim>>().stages;
  const TreeAttention& attention = params.attention;
  const QueryBlock block(attention);
  const WarpRows rows(attention, block.span);
  RegisterTile<HeadDim> output;
  RegisterTile<HeadDim> outputGradient;
  rows.load(attention.output, block.head * HeadDim, output);
  rows.load(params.outputGradient, block.head * HeadDim, outputGradient);

  QueryStats stats[2];
  QueryStats* saved = params.getStats(block.head, block.span) + getWarp() * kTileRows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stats[half] = {attention.logSumExps.row<float>(rows.getRow(half))[block.head],
                   computeRowDot(output, outputGradient, half)};
    if (getLaneColumn() == 0) saved[getLaneRow(half)] = stats[half];
  }

  Accum<HeadDim> gradient;
  using Step = Accum<Rows>;
  const auto addKeys = [&](Step& dots, Tile<HeadDim>* keys, Tile<HeadDim>* values) {
    Step scoreGradients = computeDots<Rows>(outputGradient, values);
    scoreGradients.forEachWith(dots, [&](float& value, float dot, int half, int) {
      const float weight = fastExp2(dot * getScoreScale(HeadDim) - stats[half].logSumExp);
      value = weight * (value - stats[half].delta);
    });
    addWeightedRows(gradient, scoreGradients, keys);
  };
  forEachVisibleKeys<Rows>(attention, params.spans, block, stages, addKeys);
  scaleToDotGradient(gradient);
  rows.store(gradient, stages[0].keys, params.inputGradient, block.head * HeadDim);
}

// Returns the number of query spans that attend to a key of `span`, including `span`.
__device__ __forceinline__ int countQuerySpans(const SpanEnds* spans, int span) {
  return max((spans[span].maxEnd + kAttentionTile - 1) / kAttentionTile - span, 1);
}

// Schedules the longest blocks first. Prompt keys have the most queries and would form a long tail.
__global__ void sortSpansKernel(BackwardParams params) {
  const int count = countSpans(params.attention);
  const int span = static_cast<int>(getGlobalThread());
  if (span >= count) return;
  const int cost = countQuerySpans(params.spans, span);
  int rank = 0;
  for (int peer = 0; peer < count; ++peer) {
    const int peerCost = countQuerySpans(params.spans, peer);
    rank += peerCost > cost || (peerCost == cost && peer < span);
  }
  params.order[rank] = span;
}

template <int HeadDim>
struct QueryStage {
  Tile<HeadDim> queries[kAttentionWarps];
  Tile<HeadDim> outputGradients[kAttentionWarps];
  QueryStats stats[kAttentionTile];

  __device__ __forceinline__ void startCopy(const BackwardParams& params, int head, int span) {
    const WarpRows rows(params.attention, span);
    rows.copy(params.attention.input, head * HeadDim, queries);
    rows.copy(params.outputGradient, head * HeadDim, outputGradients);
    const int first = threadIdx.x * (sizeof(Words<4>) / sizeof(QueryStats));
    if (first < kAttentionTile) {
      copyAsync(stats + first, params.getStats(head, span) + first, true);
    }
  }
};

template <int HeadDim>
struct KeyValueStorage {
  KeyValueStage<HeadDim> kv;
  QueryStage<HeadDim> stages[2];
};

// One warp's 16 keys. Its score tiles are transposed: rows are keys and columns are queries.
template <int HeadDim>
struct WarpKeys {
  int first;
  int ends[2];
  Accum<HeadDim> keyGradient;
  Accum<HeadDim> valueGradient;

  template <int Rows>
  __device__ __forceinline__ void addQueries(KeyValueStage<HeadDim>& kv, QueryStage<HeadDim>& stage,
                                             int span, int tile) {
    using Step = Accum<Rows>;
    const QueryStats* stats = stage.stats + tile * kTileRows;
    const int firstQuery = span * kAttentionTile + tile * kTileRows;
    Step weights = computeDots<Rows>(kv.keys[getWarp()], stage.queries + tile);
    weights.forEach([&](float& value, int half, int column) {
      const int query = firstQuery + column;
      const bool visible = first + getLaneRow(half) <= query && query < ends[half];
      value =
          fastExp2(visible ? value * getScoreScale(HeadDim) - stats[column].logSumExp : -INFINITY);
    });
    addWeightedRows(valueGradient, weights, stage.outputGradients + tile);

    Step scoreGradients = computeDots<Rows>(kv.values[getWarp()], stage.outputGradients + tile);
    scoreGradients.forEachWith(weights, [&](float& value, float weight, int, int column) {
      value = weight * (value - stats[column].delta);
    });
    addWeightedRows(keyGradient, scoreGradients, stage.queries + tile);
  }
};

template <int HeadDim, int Rows>
__global__ void __launch_bounds__(kAttentionThreads, kBackwardBlocksPerSm)
    keyValueGradientKernel(BackwardParams params) {
  KeyValueStorage<HeadDim>& shared = getShared<KeyValueStorage<HeadDim>>();
  const TreeAttention& attention = params.attention;
  const int group = attention.heads.group();
  const int span = params.order[blockIdx.x / attention.heads.keyValues];
  const int firstHead = blockIdx.x % attention.heads.keyValues * group;
  startKeyValueCopy(attention, span, firstHead, shared.kv);
  shared.stages[0].startCopy(params, firstHead, span);

  WarpKeys<HeadDim> warp;
  warp.first = span * kAttentionTile + getWarp() * kTileRows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    warp.ends[half] = getKeyEnd(attention, warp.first + getLaneRow(half));
  }

  // A step is one span of queries of one head of the group.
  const int steps = countQuerySpans(params.spans, span) * group;
  for (int step = 0; step < steps; ++step) {
    waitForCopies();
    __syncthreads();
    const int next = step + 1;
    if (next < steps) {
      shared.stages[next % 2].startCopy(params, firstHead + next % group, span + next / group);
    }
#pragma unroll 1
    for (int tile = 0; tile < kAttentionWarps; tile += Rows / kTileRows) {
      warp.template addQueries<Rows>(shared.kv, shared.stages[step % 2], span + step / group, tile);
    }
  }

  // A warp barrier suffices, because each warp reads only its tiles of `shared.kv`.
  __syncwarp();
  scaleToDotGradient(warp.keyGradient);
  const HeadColumns offsets(attention.heads, firstHead);
  const WarpRows rows(attention, span);
  rows.store(warp.keyGradient, shared.kv.keys, params.inputGradient, offsets.key);
  rows.store(warp.valueGradient, shared.kv.values, params.inputGradient, offsets.value);
}

}  // namespace

void CudaBackend::treeAttentionBackward(const TreeAttention& attention, Matrix outputGradient,
                                        Matrix inputGradient) {
  const Heads heads = attention.heads;
  const int64_t spanCount = countSpans(attention);
  const int64_t queryCount = spanCount * kAttentionTile * heads.queries;
  void* scratch = reserve(
      scratch_, queryCount * sizeof(QueryStats) + spanCount * (sizeof(SpanEnds) + sizeof(int32_t)));
  if (dtype_ == Dtype::float32) {
    return runNaiveTreeAttentionBackward(stream(), attention, outputGradient, inputGradient,
                                         static_cast<float*>(scratch));
  }

  auto* stats = static_cast<QueryStats*>(scratch);
  auto* spanEnds = reinterpret_cast<SpanEnds*>(stats + queryCount);
  auto* order = reinterpret_cast<int32_t*>(spanEnds + spanCount);
  const BackwardParams params{attention, outputGradient, inputGradient, stats, spanEnds, order};
  const char* name = "treeAttentionBackward";
  computeSpanEnds(stream(), attention, spanEnds);
  launch(stream(), name, sortSpansKernel, makeFlatGrid(spanCount), params);
  dispatchSizes<BackwardRows>(heads, variants_.backwardRows, [&]<int HeadDim, int Rows>() {
    launch(stream(), name, queryGradientKernel<HeadDim, Rows>,
           {spanCount * heads.queries, kAttentionThreads, sizeof(KeyValueStages<HeadDim>)}, params);
    launch(stream(), name, keyValueGradientKernel<HeadDim, std::min(Rows, kMaxQueriesPerStep)>,
           {spanCount * heads.keyValues, kAttentionThreads, sizeof(KeyValueStorage<HeadDim>)},
           params);
  });
}

}  // namespace cerl::cuda
