// Block-wide iteration and softmax over one row of logits, shared by the sampler and the loss.
#pragma once

#include "cuda/exponential.cuh"
#include "cuda/reduce.cuh"

namespace cerl::cuda {

struct LogitRow {
  const float* logits;  // Readable up to the next multiple of kPack.
  int tokenizerSize;

  // Columns from `tokenizerSize` on read as -infinity.
  __device__ __forceinline__ Pack<> load(int first) const {
    Pack<> pack = first < tokenizerSize ? loadPack(logits + first) : Pack<>{};
    if (first + kPack > tokenizerSize) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) pack[i] = first + i < tokenizerSize ? pack[i] : -INFINITY;
    }
    return pack;
  }

  // Calls body(firstToken, pack) the same number of times in each thread. Prefetches one pack.
  template <typename Body>
  __device__ __forceinline__ void forEachPack(Body body) const {
    const int offset = threadIdx.x * kPack;
    const int step = blockDim.x * kPack;
    Pack<> next = load(offset);
    for (int start = 0; start < tokenizerSize; start += step) {
      const Pack<> pack = next;
      next = load(start + step + offset);
      body(start + offset, pack);
    }
  }
};

// One block per row.
inline LaunchConfig makeLogitGrid(Matrix logits, size_t sharedBytes) {
  return {logits.rows, getBlockSize(logits.cols / kPack, kMaxThreads), sharedBytes};
}

// Online softmax of logit * scale. A NaN logit makes `sum` NaN.
struct RowSoftmax {
  float scale;  // 1 / temperature
  float maximum = kLogZero;
  float sum = 0;          // Sum of exp(x), with x = (logit - maximum) * scale.
  float weightedSum = 0;  // Sum of exp(x) * x.

  // Clamped to kLogZero, so that p * log(p) is 0 for p = 0.
  __device__ __forceinline__ float getShifted(float logit) const {
    const float scaled = (logit - maximum) * scale;
    return scaled < kLogZero ? kLogZero : scaled;
  }

  __device__ __forceinline__ void updateMaximum(float newMax) {
    const float previous = maximum;
    maximum = newMax;
    const float shift = getShifted(previous);
    const float factor = fastExp(shift);
    weightedSum = factor * weightedSum + factor * shift * sum;
    sum *= factor;
  }

  __device__ __forceinline__ void add(const Pack<>& logits) {
    float packMax = maximum;
#pragma unroll
    for (int i = 0; i < kPack; ++i) packMax = fmaxf(packMax, logits[i]);
    updateMaximum(packMax);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float weight = fastExp(getShifted(logits[i]));
      sum += weight;
      weightedSum += weight * getShifted(logits[i]);
    }
  }

  __device__ __forceinline__ void mergeBlock(WarpResults<float>& results) {
    updateMaximum(reduceBlock(maximum, Maximum{}, results));
    sum = reduceBlock(sum, Sum{}, results);
    weightedSum = reduceBlock(weightedSum, Sum{}, results);
  }

  __device__ __forceinline__ float getLogprob(float logit) const {
    return getShifted(logit) - logf(sum);
  }
  __device__ __forceinline__ float getEntropy() const { return logf(sum) - weightedSum / sum; }
};

}  // namespace cerl::cuda
