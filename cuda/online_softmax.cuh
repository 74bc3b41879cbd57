// Online softmax, as in FlashAttention. Scores and log-sum-exps are in base 2.
#pragma once

#include "cuda/exponential.cuh"
#include "cuda/tiles.cuh"

namespace cerl::cuda {

// The softmax state of one warp's 16 queries.
template <int HeadDim>
struct TileSoftmax {
  Accum<HeadDim> output;
  float maximum[2] = {kLogZero, kLogZero};
  float sum[2] = {0, 0};  // This lane's partial sums.

  // `dots` holds dot(query, key), or -infinity for a masked key.
  template <int KeyCount>
  __device__ __forceinline__ void add(Accum<KeyCount>& dots, Tile<HeadDim>* values) {
    const float scale = getScoreScale(HeadDim);
    float laneMax[2] = {-INFINITY, -INFINITY};
    dots.forEach([&](float dot, int half, int) { laneMax[half] = fmaxf(laneMax[half], dot); });
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float rowMax = reduceLanes(laneMax[half], Maximum{}, kLanesPerRow);
      const float newMax = fmaxf(maximum[half], rowMax * scale);
      factor[half] = fastExp2(maximum[half] - newMax);
      maximum[half] = newMax;
      sum[half] *= factor[half];
    }
    output.forEach([&](float& value, int half, int) { value *= factor[half]; });
    dots.forEach([&](float& dot, int half, int) {
      dot = fastExp2(dot * scale - maximum[half]);
      sum[half] += dot;
    });
    addWeightedRows(output, dots, values);
  }

  // Normalizes `output`. A fully masked query gets zeros and a log-sum-exp of kLogZero.
  __device__ __forceinline__ void finalize(float (&logSumExps)[2]) {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = reduceLanes(sum[half], Sum{}, kLanesPerRow);
      factor[half] = total == 0 ? 0.0f : __fdividef(1.0f, total);
      logSumExps[half] = total == 0 ? kLogZero : maximum[half] + log2f(total);
    }
    output.forEach([&](float& value, int half, int) { value *= factor[half]; });
  }
};

// Merges one pack of a query's output from one or more normalized partial results.
struct PartialMerge {
  Pack<> weighted{};
  float maximum = kLogZero;
  float sum = 0;

  __device__ __forceinline__ void add(const Pack<>& output, float logSumExp) {
    const float newMax = fmaxf(maximum, logSumExp);
    const float factor = fastExp2(maximum - newMax);
    const float weight = fastExp2(logSumExp - newMax);
    weighted = weighted * factor + output * weight;
    sum = sum * factor + weight;
    maximum = newMax;
  }

  __device__ __forceinline__ Pack<> getOutput() const { return weighted * __fdividef(1.0f, sum); }
  __device__ __forceinline__ float getLogSumExp() const { return maximum + log2f(sum); }
};

}  // namespace cerl::cuda
