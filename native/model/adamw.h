// The AdamW update of one parameter, shared by all back ends.
#pragma once

#include <cmath>

#include "model/numbers.h"

namespace cerl {

struct AdamStep {
  float gradientScale;  // The gradient clipping factor.
  float beta1;
  float beta2;
  float stepSize;         // rate / (1 - beta1^step)
  float rootCorrection2;  // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float decay;  // rate * weight decay
};

CERL_HOST_DEVICE void applyAdamUpdate(const AdamStep& step, float gradient, float& weight,
                                      float& expAvg, float& expAvgSq) {
  gradient *= step.gradientScale;
  expAvg += (1 - step.beta1) * (gradient - expAvg);
  expAvgSq += (1 - step.beta2) * (gradient * gradient - expAvgSq);
  const float direction = expAvg / (sqrtf(expAvgSq) * step.rootCorrection2 + step.epsilon);
  weight -= step.stepSize * direction + step.decay * weight;
}

}  // namespace cerl
