// Direct-mapped cache of RoPE cosines and sines. Consecutive steps reuse the same positions.
#pragma once

#include <vector>

#include "model/views.h"

namespace cerl::cpu {

class AngleCache {
 public:
  // Implements Backend::computeRopeAngles.
  void fill(const int32_t* positions, const float* frequencies, float scale, Matrix angles);

 private:
  static constexpr uint32_t kSlots = 2048;

  std::vector<float> frequencies_;
  float scale_ = 0;
  std::vector<int64_t> positions_;  // [kSlots]: the position cached in each row of `table_`.
  std::vector<float> table_;        // [kSlots, headDim]
};

}  // namespace cerl::cpu
