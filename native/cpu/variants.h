// The builds of kernels/, one per instruction set and compute dtype.
#pragma once

#include "model/backend.h"

namespace cerl::cpu {

// Maximum rows * grouped query heads per attention item, so that its scores fit in the cache.
constexpr int32_t kAttentionTile = 96;

using BackendFactory = std::unique_ptr<Backend>(const BackendOptions& options);

// clang-format off
namespace baseline_float32 { BackendFactory createBackend; }
namespace baseline_bfloat16 { BackendFactory createBackend; }
namespace avx2_float32 { BackendFactory createBackend; }
namespace avx2_bfloat16 { BackendFactory createBackend; }
namespace avx512_float32 { BackendFactory createBackend; }
namespace avx512_bfloat16 { BackendFactory createBackend; }
// clang-format on

}  // namespace cerl::cpu
