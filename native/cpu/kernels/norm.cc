// RMSNorm of the residual stream.
#include "cpu/kernels/reduce.h"

namespace cerl::cpu::CERL_VARIANT {

void CpuBackend::norm(const Norm& norm) {
  const int64_t width = norm.input.cols;
  const Element* weight = norm.weight.row<Element>(0);
  context_.pool.forEach(norm.input.rows, 2 * width * kElementCost, [&](int64_t row, int) {
    const float* input = norm.input.row<float>(row);
    Element* output = norm.output.row<Element>(row);
    Element* saved = norm.normalized ? norm.normalized.row<Element>(row) : nullptr;
    const float scale = computeInverseRms(input, width, norm.epsilon);
    if (norm.scales) *norm.scales.row<float>(row) = scale;
    forEachVector(width, [&](int64_t col, int64_t count) {
      const Floats normalized = load(input + col, count) * splat(scale);
      if (saved) store(normalized, saved + col, count);
      store(normalized * load(weight + col, count), output + col, count);
    });
  });
}

void CpuBackend::normBackward(const Norm& norm, const NormGradients& gradients) {
  const int64_t width = gradients.output.cols;
  const Element* weight = norm.weight.row<Element>(0);
  const auto processRow = [&](int64_t row, float* weightSums) {
    const Element* outputGrad = gradients.output.row<Element>(row);
    const Element* normalized = norm.normalized.row<Element>(row);
    float* residual = gradients.residual.row<float>(row);
    Element* rounded = gradients.rounded.row<Element>(row);

    Floats products = setZero();
    forEachVector(width, [&](int64_t col, int64_t count) {
      const Floats product = load(outputGrad + col, count) * load(normalized + col, count);
      addInPlace(product, weightSums + col, count);
      products = hn::MulAdd(product, load(weight + col, count), products);
    });
    const Floats mean = splat(reduceSum(products) / width);
    const Floats scale = splat(*norm.scales.row<float>(row));
    forEachVector(width, [&](int64_t col, int64_t count) {
      const Floats weighted = load(outputGrad + col, count) * load(weight + col, count);
      const Floats projected = hn::NegMulAdd(load(normalized + col, count), mean, weighted);
      const Floats sum = hn::MulAdd(projected, scale, load(residual + col, count));
      store(sum, residual + col, count);
      store(sum, rounded + col, count);
    });
  };
  const float* totals = reduceRows(beginOperation(), gradients.output.rows, width,
                                   3 * width * kElementCost, processRow);
  if (gradients.weight) addRow(totals, gradients.weight.row<float>(0), width);
}

}  // namespace cerl::cpu::CERL_VARIANT
