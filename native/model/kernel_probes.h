// Runs one kernel family on fixed pseudo-random inputs. The self-test compares the outputs of two
// back ends. Inputs are exact in bfloat16, so they are equal in both compute dtypes.
#pragma once

#include "model/transformer.h"

namespace cerl {

struct ProbeOutput {
  std::string name;
  Dtype dtype;  // The dtype that the kernel stored it in.
  std::vector<float> values;
};

// A probe may also run the kernels of earlier ones, so the first mismatch identifies the fault.
std::vector<std::string> listKernelProbes();
// Uses the model's dtype, heads, widths and vocabulary, and none of its weights.
std::vector<ProbeOutput> runKernelProbe(const Model& model, const std::string& name);

}  // namespace cerl
