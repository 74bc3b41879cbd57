// The sampling request, result and Gumbel noise, shared by all back ends.
#pragma once

#include <cmath>

#include "model/numbers.h"

namespace cerl {

// The sampled token is the candidate that maximizes logit / temperature + Gumbel noise; ties go to
// the lowest id. Candidates are filtered by top-k, then by top-p over the renormalized top-k
// distribution. Tokens that tie with the last candidate are included.
struct SampleRequest {
  uint32_t seedLow;
  uint32_t seedHigh;
  int32_t offset;     // The token's index in its segment.
  int32_t topK;       // 0 disables top-k.
  float temperature;  // 0 is greedy, and reports the log-probability at temperature 1.
  float topP;         // 1 disables top-p.
};

struct SampleResult {
  int32_t token;  // Always a valid id. NaN logits yield a NaN `logprob`.
  float logprob;  // After temperature, before top-k and top-p.
};

// A bijective hash with full avalanche. `Bits` is uint32_t or a SIMD vector of it.
template <typename Bits>
CERL_HOST_DEVICE Bits mixBits(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x7feb352dU;
  bits = (bits ^ (bits >> 15)) * 0x846ca68bU;
  return bits ^ (bits >> 16);
}

struct NoiseKey {
  uint32_t inner;
  uint32_t outer;
};

CERL_HOST_DEVICE NoiseKey createNoiseKey(const SampleRequest& request) {
  const uint32_t offset = mixBits(static_cast<uint32_t>(request.offset) + 1);
  const uint32_t inner = mixBits(request.seedLow ^ offset);
  return {inner, mixBits(request.seedHigh + inner)};
}

template <typename Bits>
CERL_HOST_DEVICE Bits computeNoiseBits(NoiseKey key, Bits token) {
  return mixBits(mixBits(token ^ key.inner) + key.outer);
}

// Decreasing in `bits`, so the largest noise values come from small `bits`, where float is exact.
CERL_HOST_DEVICE float computeGumbelNoise(uint32_t bits) {
  const float uniform = fminf((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

}  // namespace cerl
