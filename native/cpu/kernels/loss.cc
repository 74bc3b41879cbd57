// Fused loss: log-probabilities, loss and logit gradient, computed row by row.
#include "cpu/kernels/backend.h"
#include "cpu/kernels/logits.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

// `coefficients` has one element per target of the chunk, starting at `firstTarget`.
void computeRowLoss(const Loss& loss, int64_t row, float* coefficients, int32_t firstTarget) {
  float* values = loss.logits.row<float>(row);
  const Logits logits(values, loss.tokenizerSize, loss.temperatures[row]);
  const int32_t first = loss.targetStarts[row];
  const int32_t end = loss.targetStarts[row + 1];
  // Save the target logits before the softmax weights overwrite them.
  for (int32_t index = first; index < end; ++index) {
    coefficients[index - firstTarget] = values[loss.targets[index].token];
  }

  BlockedSum weightSum;
  BlockedSum exponentSum;
  forEachVector(logits.size(), [&](int64_t token, int64_t count) CERL_INLINE_LAMBDA {
    const Floats exponents = logits.getExponent(logits.loadVector(token, count));
    const Floats weights = fastExp2(exponents);
    weightSum.add(weights);
    exponentSum.add(weights * hn::Max(exponents, splat(-kMaxExponent)));
    store(weights, values + token, count);
  });
  const float total = weightSum.total();
  const float entropy = std::log(total) - exponentSum.total() / (total * kLog2E);

  float coefficientSum = 0;
  for (int32_t index = first; index < end; ++index) {
    float& coefficient = coefficients[index - firstTarget];
    const float logprob = logits.getLogprob(coefficient, total);
    coefficient =
        evaluateTarget(loss.targets[index], loss.lossSpec, logprob, entropy, loss.results[index]);
    coefficient /= logits.temperature();
    coefficientSum += coefficient;
  }
  if (!loss.gradient) return;

  // `values` retains the float32 gradient, so that a target's element is rounded only once.
  Element* gradient = loss.gradient.row<Element>(row);
  const Floats scale = splat(coefficientSum / total);
  forEachVector(logits.size(), [&](int64_t token, int64_t count) {
    const Floats scaled = load(values + token, count) * scale;
    store(scaled, values + token, count);
    store(scaled, gradient + token, count);
  });
  std::fill(gradient + loss.tokenizerSize, gradient + loss.gradient.cols, Element{});
  for (int32_t index = first; index < end; ++index) {
    const int32_t token = loss.targets[index].token;
    values[token] -= coefficients[index - firstTarget];
    gradient[token] = fromFloat<Element>(values[token]);
  }
}

}  // namespace

void CpuBackend::loss(const Loss& loss) {
  const int32_t firstTarget = loss.targetStarts[0];
  const int32_t targetCount = loss.targetStarts[loss.logits.rows] - firstTarget;
  float* coefficients = beginOperation().scratch.allocate<float>(targetCount);
  context_.pool.forEach(
      loss.logits.rows, 2 * loss.tokenizerSize * kExponentialCost,
      [&](int64_t row, int) { computeRowLoss(loss, row, coefficients, firstTarget); });
}

}  // namespace cerl::cpu::CERL_VARIANT
