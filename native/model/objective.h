// The loss of one target, shared by all back ends.
#pragma once

#include <cmath>

#include "model/numbers.h"

namespace cerl {

enum class TargetKind : int32_t { supervised = 0, policy = 1 };

struct Target {
  int32_t token;
  TargetKind kind;
  float weight;
  float advantage;
  float samplerLogprob;
  float referenceLogprob;
};

struct TargetResult {
  float logprob;
  float entropy;  // Of the distribution at the target's row.
  float loss;     // Multiplied by Target::weight.
  float kl;
  float clipped;  // 1 or 0.
};

struct LossSpec {
  float epsilonLow;
  float epsilonHigh;
  float beta;
};

// Bounds the log-ratio to the sampler or reference policy, so that exp() is finite.
constexpr float kMaxLogRatio = 20.0f;

// Fills `result` and returns g = -d loss / d logprob. With T the row's temperature, the gradient of
// the row's logits is (sum(g) * softmax - sum(g * onehot)) / T.
CERL_HOST_DEVICE float evaluateTarget(const Target& target, const LossSpec& lossSpec, float logprob,
                                      float entropy, TargetResult& result) {
  result = {logprob, entropy, 0.0f, 0.0f, 0.0f};
  if (target.weight == 0.0f) return 0.0f;
  if (target.kind == TargetKind::supervised) {
    result.loss = -target.weight * logprob;
    return target.weight;
  }

  const float logRatio = logprob - target.samplerLogprob;
  const float ratio = expf(logRatio > kMaxLogRatio ? kMaxLogRatio : logRatio);
  const float bound = target.advantage > 0 ? 1 + lossSpec.epsilonHigh : 1 - lossSpec.epsilonLow;
  const bool clipped = ratio * target.advantage > bound * target.advantage;
  float loss = -(clipped ? bound : ratio) * target.advantage;
  float coefficient = clipped ? 0.0f : ratio * target.advantage;

  if (lossSpec.beta != 0.0f) {
    const float referenceLogRatio = fminf(target.referenceLogprob - logprob, kMaxLogRatio);
    result.kl = expm1f(referenceLogRatio) - referenceLogRatio;
    loss += lossSpec.beta * result.kl;
    coefficient += lossSpec.beta * expm1f(referenceLogRatio);
  }
  result.loss = target.weight * loss;
  result.clipped = clipped ? 1.0f : 0.0f;
  return target.weight * coefficient;
}

}  // namespace cerl
