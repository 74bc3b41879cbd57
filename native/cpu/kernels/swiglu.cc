// SwiGLU activation and its gradient.
#include "cpu/kernels/backend.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

CERL_INLINE Floats computeSigmoid(Floats x) {
  return splat(1) / (splat(1) + fastExp2(hn::Min(x * splat(-kLog2E), splat(kMaxExponent))));
}

}  // namespace

void CpuBackend::swiglu(Matrix input, Matrix output) {
  const int64_t width = output.cols;
  context_.pool.forEach(input.rows, width * kExponentialCost, [&](int64_t row, int) {
    const Element* gates = input.row<Element>(row);
    const Element* values = gates + width;
    Element* results = output.row<Element>(row);
    forEachVector(width, [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
      const Floats gate = load(gates + col, count);
      store(gate * computeSigmoid(gate) * load(values + col, count), results + col, count);
    });
  });
}

void CpuBackend::swigluBackward(Matrix input, Matrix outputGradient) {
  const int64_t width = outputGradient.cols;
  context_.pool.forEach(input.rows, width * kExponentialCost, [&](int64_t row, int) {
    Element* gates = input.row<Element>(row);
    Element* values = gates + width;
    const Element* outputGrad = outputGradient.row<Element>(row);
    forEachVector(width, [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
      const Floats gate = load(gates + col, count);
      const Floats activation = computeSigmoid(gate);
      const Floats gradient = load(outputGrad + col, count) * activation;
      const Floats derivative = hn::MulAdd(gate, splat(1) - activation, splat(1));
      store(gradient * derivative * load(values + col, count), gates + col, count);
      store(gradient * gate, values + col, count);
    });
  });
}

}  // namespace cerl::cpu::CERL_VARIANT
