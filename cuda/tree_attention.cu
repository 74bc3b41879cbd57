// The forward pass of attention over a packed tree.
#include "cuda/naive_attention.h"
#include "cuda/online_softmax.cuh"
#include "cuda/tree_spans.cuh"

namespace cerl::cuda {
namespace {

// One warp per span.
__global__ void spanEndsKernel(TreeAttention attention, SpanEnds* spans) {
  SpanEnds ends{INT32_MAX, 0};
  for (int offset = getLane(); offset < kAttentionTile; offset += kWarpSize) {
    const int end = getKeyEnd(attention, blockIdx.x * kAttentionTile + offset);
    ends = {min(ends.minEnd, end), max(ends.maxEnd, end)};
  }
  ends = {reduceLanes(ends.minEnd, Minimum{}), reduceLanes(ends.maxEnd, Maximum{})};
  if (getLane() == 0) spans[blockIdx.x] = ends;
}

template <int HeadDim, int KeyCount>
__global__ void __launch_bounds__(kAttentionThreads, kForwardBlocksPerSm<KeyCount>)
    treeAttentionKernel(TreeAttention attention, const SpanEnds* spans) {
  KeyValueStage<HeadDim>* stages = getShared<KeyValueStages<HeadDim>>().stages;
  const QueryBlock block(attention);
  TileSoftmax<HeadDim> softmax;
  forEachVisibleKeys<KeyCount>(attention, spans, block, stages,
                               [&](Accum<KeyCount>& dots, Tile<HeadDim>*, Tile<HeadDim>* values) {
                                 softmax.add(dots, values);
                               });

  float logSumExps[2];
  softmax.finalize(logSumExps);
  const WarpRows rows(attention, block.span);
  rows.store(softmax.output, stages[0].keys, attention.output, block.head * HeadDim);
  if (!attention.logSumExps || getLaneColumn() != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (getLaneRow(half) >= rows.count) continue;
    attention.logSumExps.row<float>(rows.getRow(half))[block.head] = logSumExps[half];
  }
}

}  // namespace

void computeSpanEnds(cudaStream_t stream, const TreeAttention& attention, SpanEnds* spans) {
  launch(stream, "treeAttention", spanEndsKernel, {countSpans(attention), kWarpSize}, attention,
         spans);
}

void CudaBackend::treeAttention(const TreeAttention& attention) {
  if (dtype_ == Dtype::float32) return runNaiveTreeAttention(stream(), attention);
  const Heads heads = attention.heads;
  const int64_t spanCount = countSpans(attention);
  auto* spans = static_cast<SpanEnds*>(reserve(scratch_, spanCount * sizeof(SpanEnds)));
  computeSpanEnds(stream(), attention, spans);
  dispatchSizes<ForwardKeys>(heads, variants_.forwardKeys, [&]<int HeadDim, int KeyCount>() {
    launch(stream(), "treeAttention", treeAttentionKernel<HeadDim, KeyCount>,
           {spanCount * heads.queries, kAttentionThreads, sizeof(KeyValueStages<HeadDim>)},
           attention, spans);
  });
}

}  // namespace cerl::cuda
