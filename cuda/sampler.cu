// Sort-free Gumbel-max sampling, with one block per row.
//
// Unfiltered sampling is one pass over the logits. Top-k first finds the k-th largest logit by
// radix select. Top-p uses rejection: the argmax of a set is also the argmax of every subset that
// contains it, so the kernel samples, sums the mass of the more probable tokens, and resamples
// among those only if that mass reaches topP. With topP = 0.95, 95% of first samples are accepted.
#include "cuda/cuda_backend.h"
#include "cuda/logits.cuh"

namespace cerl::cuda {
namespace {

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBinsPerGroup = 32;
constexpr int kBinGroups = kBins / kBinsPerGroup;
constexpr uint32_t kSignBit = 0x80000000U;
constexpr int32_t kNoToken = INT32_MAX;

struct SharedStorage {
  WarpResults<float> floats;
  WarpResults<int32_t> tokens;
  int32_t bins[kBins];
  int32_t groups[kBinGroups];
};

// Maps float bits to an integer key in descending order. The mapping is its own inverse.
__device__ __forceinline__ uint32_t toDescendingKey(uint32_t bits) {
  return bits & kSignBit ? bits : bits ^ ~kSignBit;
}

// Returns the index where the prefix sum of `counts` reaches `rank`; makes `rank` relative to it.
__device__ __forceinline__ int findRank(const int32_t* counts, int& rank) {
  int index = 0;
  for (; counts[index] < rank; ++index) rank -= counts[index];
  return index;
}

// Radix select: returns the logit at `rank`, where the largest has rank 1.
__device__ __forceinline__ float selectKthLogit(const LogitRow& row, int rank,
                                                SharedStorage& shared) {
  uint32_t prefix = 0;
  uint32_t prefixMask = 0;
  for (int unknownBits = 32; unknownBits > 0; unknownBits -= kDigitBits) {
    const int shift = max(unknownBits - kDigitBits, 0);
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) shared.bins[bin] = 0;
    __syncthreads();
    row.forEachPack([&](int first, const Pack<>& logits) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const uint32_t key = toDescendingKey(__float_as_uint(logits[i]));
        if (first + i < row.tokenizerSize && (key & prefixMask) == prefix) {
          atomicAdd(&shared.bins[(key >> shift) % kBins], 1);
        }
      }
    });
    __syncthreads();
    for (int group = threadIdx.x; group < kBinGroups; group += blockDim.x) {
      int32_t count = 0;
      // The rotation by `group` avoids bank conflicts.
      for (int i = 0; i < kBinsPerGroup; ++i) {
        count += shared.bins[group * kBinsPerGroup + (group + i) % kBinsPerGroup];
      }
      shared.groups[group] = count;
    }
    __syncthreads();
    const int firstBin = findRank(shared.groups, rank) * kBinsPerGroup;
    const uint32_t digit = firstBin + findRank(shared.bins + firstBin, rank);
    prefix |= digit << shift;
    prefixMask = ~0U << shift;
    __syncthreads();
  }
  return __uint_as_float(toDescendingKey(prefix));
}

// Running argmax of the perturbed scores of the tokens whose logit is at least `minLogit`.
struct GumbelArgmax {
  NoiseKey key;
  float scale;
  bool greedy;
  float minLogit;
  float bestScore = -INFINITY;
  float warpBestScore = -INFINITY;
  int32_t token = kNoToken;

  // gumbel(bits) <= -log(uniform) <= (clz(bits) + 1) * log(2). This bound avoids two logarithms for
  // almost every token.
  __device__ __forceinline__ static float getNoiseBound(uint32_t bits) {
    constexpr float kLn2UpperBound = 0.7f;
    return static_cast<float>(__clz(static_cast<int>(bits)) + 1) * kLn2UpperBound;
  }

  // Every lane of the warp must participate, with `first` increasing between calls.
  __device__ __forceinline__ void add(int first, const Pack<>& logits) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const uint32_t bits = computeNoiseBits(key, static_cast<uint32_t>(first + i));
      const float scaled = logits[i] * scale;
      if (logits[i] >= minLogit && scaled + getNoiseBound(bits) >= warpBestScore) {
        const float score = greedy ? scaled : scaled + computeGumbelNoise(bits);
        if (score > bestScore) token = first + i;
        bestScore = fmaxf(bestScore, score);
      }
    }
    if (__ballot_sync(kFullMask, bestScore > warpBestScore))
      warpBestScore = reduceLanes(bestScore, Maximum{});
  }

  // Returns token 0 if no logit is finite.
  __device__ __forceinline__ int32_t reduceToken(SharedStorage& shared) const {
    const bool isBest = bestScore == reduceBlock(bestScore, Maximum{}, shared.floats);
    const int32_t first = reduceBlock(isBest ? token : kNoToken, Minimum{}, shared.tokens);
    return first == kNoToken ? 0 : first;
  }
};

// Returns whether the tokens above `logit` have at least `topP` of the top-k probability mass.
__device__ __forceinline__ bool isOutsideTopP(const LogitRow& row, const RowSoftmax& softmax,
                                              float logit, float topKLogit, float topP,
                                              SharedStorage& shared) {
  float massAbove = 0;
  float total = 0;
  row.forEachPack([&](int, const Pack<>& logits) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float weight = fastExp(softmax.getShifted(logits[i]));
      if (logits[i] > logit) massAbove += weight;
      if (logits[i] >= topKLogit) total += weight;
    }
  });
  massAbove = reduceBlock(massAbove, Sum{}, shared.floats);
  total = reduceBlock(total, Sum{}, shared.floats);
  return massAbove > 0 && massAbove >= topP * total;
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    sampleKernel(Matrix logits, int32_t tokenizerSize, const SampleRequest* requests,
                 SampleResult* results) {
  beginDependentKernel();
  SharedStorage& shared = getShared<SharedStorage>();
  const LogitRow row{logits.row<float>(blockIdx.x), tokenizerSize};
  const SampleRequest request = requests[blockIdx.x];
  const bool greedy = request.temperature == 0;
  const bool hasTopK = !greedy && request.topK > 0 && request.topK < tokenizerSize;
  const float topKLogit = hasTopK ? selectKthLogit(row, request.topK, shared) : -INFINITY;

  RowSoftmax softmax{greedy ? 1.0f : 1.0f / request.temperature};
  GumbelArgmax argmax{createNoiseKey(request), softmax.scale, greedy, topKLogit};
  row.forEachPack([&](int first, const Pack<>& pack) {
    softmax.add(pack);
    argmax.add(first, pack);
  });
  softmax.mergeBlock(shared.floats);
  int32_t token = argmax.reduceToken(shared);

  // Terminates: each iteration removes candidates, and the maximum logit is always accepted.
  const bool hasTopP = !greedy && request.topP < 1 && softmax.sum >= 1;
  while (hasTopP &&
         isOutsideTopP(row, softmax, row.logits[token], topKLogit, request.topP, shared)) {
    argmax = {argmax.key, argmax.scale, false, nextafterf(row.logits[token], INFINITY)};
    row.forEachPack([&](int first, const Pack<>& pack) { argmax.add(first, pack); });
    const int32_t next = argmax.reduceToken(shared);
    if (!(row.logits[next] >= argmax.minLogit)) break;
    token = next;
  }
  if (threadIdx.x == 0) results[blockIdx.x] = {token, softmax.getLogprob(row.logits[token])};
}

}  // namespace

void CudaBackend::sample(Matrix logits, int32_t tokenizerSize, const SampleRequest* requests,
                         SampleResult* results) {
  launch(getDependentStream(), "sample", sampleKernel, makeLogitGrid(logits, sizeof(SharedStorage)),
         logits, tokenizerSize, requests, results);
}

}  // namespace cerl::cuda
