// Gumbel-max sampling. Logarithms are computed only for tokens that can be the argmax.
#include <functional>

#include "cpu/kernels/backend.h"
#include "cpu/kernels/logits.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

// `computeNoiseBits` uses arithmetic operators, which GCC vector types support.
using NoiseLanes = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));

// A lower bound, up to rounding, on the uniform variates of `computeGumbelNoise`.
CERL_INLINE Floats computeUniformNoise(NoiseKey key, int64_t firstToken) {
  NoiseLanes lanes;
  const Words tokens = hn::Iota(kWords, 0) + hn::Set(kWords, firstToken);
  hn::StoreU(tokens, kWords, reinterpret_cast<Word*>(&lanes));
  lanes = computeNoiseBits(key, lanes) >> 1;
  const auto shifted = hn::LoadU(kIntegers, reinterpret_cast<const int32_t*>(&lanes));
  return hn::ConvertTo(kFloats, shifted) * splat(0x1p-31f);
}

template <typename Body>
CERL_INLINE void forEachSetLane(Mask mask, int64_t first, const Body& body) {
  uint64_t bits = 0;
  hn::StoreMaskBits(kFloats, mask, reinterpret_cast<uint8_t*>(&bits));
  for (; bits != 0; bits &= bits - 1) body(first + __builtin_ctzll(bits));
}

// Running argmax of logit / temperature + Gumbel noise.
class GumbelArgmax {
 public:
  GumbelArgmax(const Logits& logits, NoiseKey key) : logits_(logits), key_(key) {
    // The maximum logit is always a candidate, and this is a lower bound on its score.
    setBestScore(logits.maxLogit() / logits.temperature() +
                 computeGumbelNoise(std::numeric_limits<uint32_t>::max()));
  }

  // gumbel <= -log(uniform), so a token can be the argmax only if uniform <= weight * bound().
  float bound() const { return bound_; }
  int32_t token() const { return std::max(token_, 0); }

  void addCandidate(int32_t token) {
    const float noise = computeGumbelNoise(computeNoiseBits(key_, static_cast<uint32_t>(token)));
    const float score = logits_[token] / logits_.temperature() + noise;
    if (token_ >= 0 ? score <= bestScore_ : score < bestScore_) return;
    token_ = token;
    setBestScore(score);
  }

 private:
  void setBestScore(float score) {
    constexpr float kRoundingMargin = 1e-5f;
    const float maximum = logits_.maxLogit() / logits_.temperature();
    const float margin = kRoundingMargin * (1 + std::abs(maximum) + std::abs(score));
    bestScore_ = score;
    bound_ = std::isfinite(maximum) ? std::exp(maximum - score + margin) : kInfinity;
  }

  const Logits& logits_;
  const NoiseKey key_;
  int32_t token_ = -1;
  float bestScore_;
  float bound_;
};

struct SampledToken {
  int32_t token;
  float totalWeight;  // Sum over all tokens, including those below `minLogit`.
};

// Samples among the tokens whose logit is at least `minLogit`.
SampledToken sampleToken(const Logits logits, NoiseKey key, float minLogit) {
  GumbelArgmax argmax(logits, key);
  BlockedSum total;
  forEachVector(logits.size(), [&](int64_t first, int64_t count) CERL_INLINE_LAMBDA {
    const Floats values = logits.loadVector(first, count);
    const Floats weights = fastExp2(logits.getExponent(values));
    total.add(weights);
    const Mask withinBound = computeUniformNoise(key, first) <= weights * splat(argmax.bound());
    const Mask candidates = hn::And(withinBound, values >= splat(minLogit));
    if (hn::AllFalse(kFloats, candidates)) [[likely]] {
      return;
    }
    forEachSetLane(candidates, first, [&](int64_t token) { argmax.addCandidate(token); });
  });
  return {argmax.token(), total.total()};
}

float sumWeights(const Logits logits, float minLogit) {
  BlockedSum total;
  forEachVector(logits.size(), [&](int64_t first, int64_t count) CERL_INLINE_LAMBDA {
    const Floats values = logits.loadVector(first, count);
    total.add(hn::IfThenZeroElse(values < splat(minLogit), fastExp2(logits.getExponent(values))));
  });
  return total.total();
}

// Returns the k-th largest logit. `heap` must have capacity `k`.
float findKthLogit(const Logits& logits, int64_t k, float* heap) {
  std::fill_n(heap, k, std::numeric_limits<float>::lowest());
  forEachVector(logits.size(), [&](int64_t first, int64_t count) {
    forEachSetLane(logits.loadVector(first, count) > splat(heap[0]), first, [&](int64_t token) {
      if (logits[token] <= heap[0]) return;
      std::pop_heap(heap, heap + k, std::greater());
      heap[k - 1] = logits[token];
      std::push_heap(heap, heap + k, std::greater());
    });
  });
  return heap[0];
}

SampleResult sampleGreedy(const float* values, int64_t tokenizerSize) {
  const Logits logits(values, tokenizerSize, 1);
  const int64_t index = std::find(values, values + tokenizerSize, logits.maxLogit()) - values;
  const int32_t token = index < tokenizerSize ? index : 0;
  return {token, logits.getLogprob(values[token], sumWeights(logits, -kInfinity))};
}

bool hasTopK(const SampleRequest& request, int64_t tokenizerSize) {
  return request.topK > 0 && request.topK < tokenizerSize;
}

SampleResult sampleRow(const float* values, int64_t tokenizerSize, const SampleRequest& request,
                       float* heap) {
  if (request.temperature == 0) return sampleGreedy(values, tokenizerSize);
  const Logits logits(values, tokenizerSize, request.temperature);
  const NoiseKey key = createNoiseKey(request);
  const bool useTopK = hasTopK(request, tokenizerSize);
  const float minLogit =
      useTopK ? findKthLogit(logits, request.topK, heap) : std::numeric_limits<float>::lowest();
  SampledToken sampled = sampleToken(logits, key, minLogit);

  // Top-p by rejection, without sorting: if the more probable tokens already have mass `topP`,
  // reject the token and resample among those tokens.
  if (request.topP < 1 && !std::isnan(sampled.totalWeight)) {
    const float topPWeight =
        request.topP * (useTopK ? sumWeights(logits, minLogit) : sampled.totalWeight);
    while (values[sampled.token] < logits.maxLogit()) {
      const float nextLogit = std::nextafter(values[sampled.token], kInfinity);
      if (sumWeights(logits, nextLogit) < topPWeight) break;
      sampled = sampleToken(logits, key, nextLogit);
    }
  }
  return {sampled.token, logits.getLogprob(values[sampled.token], sampled.totalWeight)};
}

}  // namespace

void CpuBackend::sample(Matrix logits, int32_t tokenizerSize, const SampleRequest* requests,
                        SampleResult* results) {
  int32_t maxTopK = 0;
  for (const SampleRequest* request = requests; request != requests + logits.rows; ++request) {
    if (hasTopK(*request, tokenizerSize)) maxTopK = std::max(maxTopK, request->topK);
  }
  const PerThread<float> heaps = beginOperation().allocatePerThread<float>(maxTopK);
  const double rowCost = 2 * tokenizerSize * kExponentialCost;
  context_.pool.forEach(logits.rows, rowCost, [&](int64_t row, int thread) {
    results[row] = sampleRow(logits.row<float>(row), tokenizerSize, requests[row], heaps[thread]);
  });
}

}  // namespace cerl::cpu::CERL_VARIANT
