// Softmax over one row of logits, shared by the sampler and the loss.
#pragma once

#include <cmath>

#include "cpu/kernels/vectors.h"

namespace cerl::cpu::CERL_VARIANT {

class Logits {
 public:
  Logits(const float* values, int64_t size, float temperature)
      : values_(values),
        size_(size),
        temperature_(temperature),
        scale_(std::min(kLog2E / temperature, std::numeric_limits<float>::max())) {
    Floats maximum = splat(-kInfinity);
    forEachVector(size, [&](int64_t token, int64_t count) {
      maximum = hn::Max(maximum, loadVector(token, count));
    });
    maxLogit_ = reduceMax(maximum);
  }

  int64_t size() const { return size_; }
  float temperature() const { return temperature_; }
  float maxLogit() const { return maxLogit_; }
  float operator[](int64_t token) const { return values_[token]; }

  // Lanes from `count` on are -infinity.
  CERL_INLINE Floats loadVector(int64_t token, int64_t count) const {
    const Floats values = load(values_ + token, count);
    if (count >= kLanes) return values;
    return hn::IfThenElse(hn::FirstN(kFloats, count), values, splat(-kInfinity));
  }

  // A token's softmax weight is 2^exponent, which is 1 for the maximum logit.
  CERL_INLINE Floats getExponent(Floats logits) const {
    return (logits - splat(maxLogit_)) * splat(scale_);
  }

  float getLogprob(float logit, float totalWeight) const {
    return (logit - maxLogit_) / temperature_ - std::log(totalWeight);
  }

 private:
  const float* values_;
  int64_t size_;
  float temperature_;
  float scale_;
  float maxLogit_;
};

// Sums in blocks, because one float32 accumulator would lose the weights of improbable tokens.
class BlockedSum {
 public:
  CERL_INLINE void add(Floats values) {
    blockSum_ += values;
    if (++count_ % kBlockLength != 0) return;
    total_ += blockSum_;
    blockSum_ = setZero();
  }

  CERL_INLINE float total() const { return reduceSum(total_ + blockSum_); }

 private:
  static constexpr uint32_t kBlockLength = 128;

  Floats blockSum_ = setZero();
  Floats total_ = setZero();
  uint32_t count_ = 0;
};

}  // namespace cerl::cpu::CERL_VARIANT
