// The kernel variants, and the sizes that the attention kernels are compiled for.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "cuda/device.h"

namespace cerl::cuda {

// The values that a template parameter is instantiated for.
template <int... Values>
struct StaticValues {
  static std::vector<int32_t> list() { return {Values...}; }

  // Calls `body` with one of the values as a std::integral_constant.
  template <typename Body>
  static void dispatch(int value, Body body) {
    ((value == Values ? body(std::integral_constant<int, Values>{}) : void()), ...);
  }
};

using HeadDims = StaticValues<16, 32, 64, 128>;
using ForwardKeys = StaticValues<16, 32, 64>;
using BackwardRows = StaticValues<16, 32, 64>;
constexpr int kMaxSmallBatchRows = 64;
constexpr int kMaxFusedNormRows = 16;

// A new variant's default must leave results unchanged, because a run that resumes from a
// checkpoint without that variant uses the default.
struct Variants {
  // Keys per warp step, in rollout and in the forward pass.
  int32_t forwardKeys = 32;
  // Keys or queries per warp step in the backward pass.
  int32_t backwardRows = 32;
  // 1 enables programmatic dependent launch for the kernels of a rollout step.
  int32_t dependentLaunch = 0;
  // The row count up to which small_linear.cu replaces cuBLAS.
  int32_t smallBatchRows = 0;
  // The row count up to which small_linear.cu also computes the preceding RMSNorm.
  int32_t fusedNormRows = 0;
  // MiB of the weight that small_linear.cu prefetches into L2 at kernel start.
  int32_t prefetchMebibytes = 0;
};

struct VariantDeclaration {
  int32_t Variants::* field;
  std::string name;
  std::vector<int32_t> values;
  std::vector<std::string> workloads;  // Defined in lib/engine/autotune-workloads.ts.
};

// The virtual architecture that the loaded kernels were compiled for: 90 for compute_90. It is
// lower than the device's when the driver compiles PTX for an earlier GPU.
int getPtxVersion();

// The variants that the loaded kernels support, in the order in which the autotuner tries them.
inline std::vector<VariantDeclaration> declareVariants() {
  // Below compute_90, `waitForPreviousKernel` is empty, so a dependent launch would be a data race.
  const auto launchValues = getPtxVersion() >= 90 ? std::vector{0, 1} : std::vector{0};
  const std::vector smallBatchValues{0, 8, 16, 32, kMaxSmallBatchRows};
  const std::vector<std::string> allWorkloads{"smallDecode", "largeDecode", "prefill", "training"};
  return {
      {&Variants::dependentLaunch, "dependent_launch", launchValues, {"smallDecode"}},
      {&Variants::smallBatchRows, "small_batch_rows", smallBatchValues, {"smallDecode"}},
      {&Variants::fusedNormRows, "fused_norm_rows", {0, 8, kMaxFusedNormRows}, {"smallDecode"}},
      {&Variants::prefetchMebibytes, "prefetch_mib", {0, 16, 32}, {"smallDecode"}},
      {&Variants::forwardKeys, "forward_keys", ForwardKeys::list(), allWorkloads},
      {&Variants::backwardRows, "backward_rows", BackwardRows::list(), {"training"}},
  };
}

// Minimum blocks per SM, which limits registers per thread. A larger KeyCount needs more registers.
template <int KeyCount>
constexpr int kForwardBlocksPerSm = KeyCount > 32 ? 2 : 3;
constexpr int kBackwardBlocksPerSm = 2;

}  // namespace cerl::cuda
