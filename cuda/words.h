// The 32-bit registers of one vectorized load or store.
#pragma once

#include <cstdint>

namespace cerl::cuda {

template <int Count>
struct alignas(Count * sizeof(uint32_t)) Words {
  uint32_t data[Count];
};

}  // namespace cerl::cuda
