// One warp per (row, head). Each lane computes the score of one of 32 rows; the lanes then
// partition the head's columns to accumulate the weighted rows.
#include "cuda/exponential.cuh"
#include "cuda/naive_attention.h"
#include "cuda/reduce.cuh"

namespace cerl::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

struct SharedStorage {
  float weights[kWarps][kWarpSize];
};

__device__ __forceinline__ float computeDot(const float* left, const float* right, int size) {
  float sum = 0;
  for (int column = 0; column < size; column += kPack) {
    sum += dot(loadPack(left + column), loadPack(right + column));
  }
  return sum;
}

// An accumulator for one head, with its columns distributed over a warp.
struct HeadAccum {
  static constexpr int kColumnsPerLane = kMaxHeadDim / kWarpSize;

  int size;
  float columns[kColumnsPerLane] = {};

  // Calls body(value, column) for each of this lane's columns.
  template <typename Body>
  __device__ __forceinline__ void forEach(Body body) {
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      const int column = i * kWarpSize + getLane();
      if (column < size) body(columns[i], column);
    }
  }

  // Accumulates the first `count` rows. Row r is scaled by the `weight` of lane r.
  __device__ __forceinline__ void add(float weight, const float* rows, int64_t stride, int count) {
    float* weights = getShared<SharedStorage>().weights[getWarp()];
    weights[getLane()] = weight;
    __syncwarp();
    forEach([&](float& value, int column) {
      for (int row = 0; row < count; ++row) value += weights[row] * rows[row * stride + column];
    });
    __syncwarp();
  }

  __device__ __forceinline__ void store(float* dst, float factor) {
    forEach([&](float value, int column) { dst[column] = value * factor; });
  }
};

struct Softmax {
  const float* query;
  HeadAccum output;
  float maximum = kLogZero;
  float sum = 0;  // This lane's partial sum.

  // `visible` is the mask of this lane's key, which must be among the first `count` if set.
  __device__ __forceinline__ void add(bool visible, const float* keys, const float* values,
                                      int64_t stride, int count) {
    const int size = output.size;
    const float score =
        visible ? computeDot(query, keys + getLane() * stride, size) * getScoreScale(size)
                : -INFINITY;
    const float newMax = fmaxf(maximum, reduceLanes(score, Maximum{}));
    const float factor = exp2f(maximum - newMax);
    const float weight = exp2f(score - newMax);
    maximum = newMax;
    sum = sum * factor + weight;
    output.forEach([&](float& value, int) { value *= factor; });
    output.add(weight, values, stride, count);
  }

  __device__ __forceinline__ void finalize(float* dst, float* logSumExp) {
    const float total = reduceLanes(sum, Sum{});
    output.store(dst, total == 0 ? 0.0f : 1.0f / total);
    if (logSumExp && getLane() == 0) *logSumExp = total == 0 ? kLogZero : maximum + log2f(total);
  }
};

__global__ void naivePagedKernel(PagedAttention attention) {
  const Heads heads = attention.heads;
  const AttentionPlan& plan = attention.plan;
  for (int work = blockIdx.x; work < *plan.itemCount * heads.keyValues; work += gridDim.x) {
    const AttentionItem item = plan.items[work / heads.keyValues];
    const int kvHead = work % heads.keyValues;
    for (int index = getWarp(); index < item.rowCount * heads.group(); index += kWarps) {
      const ItemQuery query = getItemQuery(heads, item, kvHead, index);
      const int column = query.head * heads.size;
      Softmax softmax{attention.input.row<float>(query.row) + column, {heads.size}};
      for (int run = item.firstRun; run < item.firstRun + item.runCount; ++run) {
        const int count = countVisibleSlots(plan.runs[run], attention.positions[query.row]);
        if (count <= 0) continue;
        const auto page =
            getPageHead<float>(attention.cache, plan.runs[run].page, kvHead, heads.size);
        softmax.add(getLane() < count, page.keys, page.values, heads.size, count);
      }
      if (item.firstPartial == kNoPartial) {
        softmax.finalize(attention.output.row<float>(query.row) + column, nullptr);
      } else {
        softmax.finalize(plan.partialOutputs + query.partial * heads.size,
                         plan.partialLogSumExps + query.partial);
      }
    }
  }
}

// Calls body(firstKey, count, visible) for each group of 32 keys that has a visible key.
template <typename Body>
__device__ __forceinline__ void forEachKeyGroup(const int32_t* ends, int query, Body body) {
  for (int first = 0; first <= query; first += kWarpSize) {
    const int key = first + getLane();
    const bool visible = key <= query && query < ends[key];
    if (__ballot_sync(kFullMask, visible)) body(first, min(query + 1 - first, kWarpSize), visible);
  }
}

__device__ __forceinline__ int getWarpHead() {
  return blockIdx.y * kWarps + getWarp();
}

__global__ void naiveTreeKernel(TreeAttention attention) {
  const int row = blockIdx.x;
  const int head = getWarpHead();
  if (head >= attention.heads.queries) return;
  const Matrix input = attention.input;
  const HeadColumns offsets(attention.heads, head);
  Softmax softmax{input.row<float>(row) + offsets.query, {attention.heads.size}};
  forEachKeyGroup(attention.ends, row, [&](int first, int count, bool visible) {
    const float* rows = input.row<float>(first);
    softmax.add(visible, rows + offsets.key, rows + offsets.value, input.stride, count);
  });
  softmax.finalize(attention.output.row<float>(row) + offsets.query,
                   attention.logSumExps ? attention.logSumExps.row<float>(row) + head : nullptr);
}

struct BackwardParams {
  TreeAttention attention;
  Matrix outputGradient;
  Matrix inputGradient;
  float* deltas;  // dot(output, outputGradient) per row and query head.

  struct Pair {
    float weight;
    float dotGradient;  // Gradient of dot(query, key).
  };

  __device__ __forceinline__ Pair computePair(int query, int key, int head, float delta) const {
    const int size = attention.heads.size;
    const HeadColumns offsets(attention.heads, head);
    const float* keyRow = attention.input.row<float>(key);
    const float dot =
        computeDot(attention.input.row<float>(query) + offsets.query, keyRow + offsets.key, size);
    const float weight =
        exp2f(dot * getScoreScale(size) - attention.logSumExps.row<float>(query)[head]);
    const float weightGradient =
        computeDot(outputGradient.row<float>(query) + offsets.query, keyRow + offsets.value, size);
    return {weight, weight * (weightGradient - delta) / sqrtf(static_cast<float>(size))};
  }
};

__global__ void naiveQueryGradientKernel(BackwardParams params) {
  const TreeAttention& attention = params.attention;
  const int row = blockIdx.x;
  const int head = getWarpHead();
  if (head >= attention.heads.queries) return;
  const HeadColumns offsets(attention.heads, head);
  const float delta =
      computeDot(attention.output.row<float>(row) + offsets.query,
                 params.outputGradient.row<float>(row) + offsets.query, attention.heads.size);
  if (getLane() == 0) params.deltas[int64_t{row} * attention.heads.queries + head] = delta;

  HeadAccum gradient{attention.heads.size};
  forEachKeyGroup(attention.ends, row, [&](int first, int count, bool visible) {
    const int key = first + getLane();
    gradient.add(visible ? params.computePair(row, key, head, delta).dotGradient : 0.0f,
                 attention.input.row<float>(first) + offsets.key, attention.input.stride, count);
  });
  gradient.store(params.inputGradient.row<float>(row) + offsets.query, 1.0f);
}

__global__ void naiveKeyValueGradientKernel(BackwardParams params) {
  const TreeAttention& attention = params.attention;
  const Heads heads = attention.heads;
  const int key = blockIdx.x;
  if (getWarpHead() >= heads.keyValues) return;
  const int firstHead = getWarpHead() * heads.group();
  const int end = attention.ends[key];

  HeadAccum keyGradient{heads.size};
  HeadAccum valueGradient{heads.size};
  for (int head = firstHead; head < firstHead + heads.group(); ++head) {
    const int column = head * heads.size;
    for (int first = key; first < end; first += kWarpSize) {
      const int query = first + getLane();
      const int count = min(end - first, kWarpSize);
      BackwardParams::Pair pair{};
      if (query < end) {
        pair = params.computePair(query, key, head,
                                  params.deltas[int64_t{query} * heads.queries + head]);
      }
      keyGradient.add(pair.dotGradient, attention.input.row<float>(first) + column,
                      attention.input.stride, count);
      valueGradient.add(pair.weight, params.outputGradient.row<float>(first) + column,
                        params.outputGradient.stride, count);
    }
  }
  const HeadColumns offsets(heads, firstHead);
  keyGradient.store(params.inputGradient.row<float>(key) + offsets.key, 1.0f);
  valueGradient.store(params.inputGradient.row<float>(key) + offsets.value, 1.0f);
}

LaunchConfig makeHeadGrid(int64_t rowCount, int headCount) {
  return {rowCount, kThreads, sizeof(SharedStorage), divideUp(headCount, kWarps)};
}

}  // namespace

void runNaivePagedAttention(cudaStream_t stream, const PagedAttention& attention, int blocks) {
  launch(stream, "pagedAttention", naivePagedKernel, {blocks, kThreads, sizeof(SharedStorage)},
         attention);
}

void runNaiveTreeAttention(cudaStream_t stream, const TreeAttention& attention) {
  launch(stream, "treeAttention", naiveTreeKernel,
         makeHeadGrid(attention.input.rows, attention.heads.queries), attention);
}

void runNaiveTreeAttentionBackward(cudaStream_t stream, const TreeAttention& attention,
                                   Matrix outputGradient, Matrix inputGradient, float* deltas) {
  const BackwardParams params{attention, outputGradient, inputGradient, deltas};
  launch(stream, "treeAttentionBackward", naiveQueryGradientKernel,
         makeHeadGrid(attention.input.rows, attention.heads.queries), params);
  launch(stream, "treeAttentionBackward", naiveKeyValueGradientKernel,
         makeHeadGrid(attention.input.rows, attention.heads.keyValues), params);
}

}  // namespace cerl::cuda
