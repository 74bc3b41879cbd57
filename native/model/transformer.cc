#include "model/transformer.h"

namespace cerl {

Model::Model(ModelSpec modelSpec, Dtype dtype, int32_t threads)
    : spec(std::move(modelSpec)),
      dtype(dtype),
      backend(
          openBackend({dtype, threads, shape.heads, shape.hiddenSize, shape.intermediateSize})) {
  ropeFrequencies.assign(spec.ropeFrequencies);
}

NormActivations allocateNormActivations(const Model& model, Arena& arena, int64_t rowCount,
                                        bool saveForBackward) {
  const Matrix output = arena.allocate(model.dtype, rowCount, model.shape.hiddenSize);
  if (!saveForBackward) return {output, {}, {}};
  return {output, arena.allocate(model.dtype, rowCount, model.shape.hiddenSize),
          arena.allocate(Dtype::float32, rowCount, 1)};
}

LayerActivations allocateLayerActivations(const Model& model, Arena& arena, int64_t rowCount,
                                          bool saveForBackward) {
  const Shape& shape = model.shape;
  const bool savesQkv = saveForBackward && shape.hasQkNorm;
  LayerActivations saved;
  saved.inputNorm = allocateNormActivations(model, arena, rowCount, saveForBackward);
  saved.qkv = arena.allocate(model.dtype, rowCount, shape.heads.width());
  saved.rotatedQkv =
      savesQkv ? arena.allocate(model.dtype, rowCount, shape.heads.width()) : saved.qkv;
  saved.attentionOutput = arena.allocate(model.dtype, rowCount, shape.heads.queryWidth());
  saved.logSumExps = arena.allocate(Dtype::float32, rowCount, shape.heads.queries);
  saved.postAttentionNorm = saveForBackward
                                ? allocateNormActivations(model, arena, rowCount, saveForBackward)
                                : saved.inputNorm;
  saved.gateUp = arena.allocate(model.dtype, rowCount, 2 * shape.intermediateSize);
  saved.activated = arena.allocate(model.dtype, rowCount, shape.intermediateSize);
  return saved;
}

ResidualStream allocateResidualStream(const Model& model, Arena& arena, int64_t rowCount) {
  return {arena.allocate(Dtype::float32, rowCount, model.shape.hiddenSize),
          arena.allocate(Dtype::float32, rowCount, model.shape.heads.size),
          arena.allocate(model.dtype, rowCount, model.layout.maxLoraRank)};
}

Norm Transformer::createNorm(const RmsNorm& norm, const NormActivations& saved) const {
  const auto& [output, normalized, scales] = saved;
  return {stream_.residual, weights_[norm.weight], norm.epsilon, output, normalized, scales};
}

RopeArguments Transformer::createRope(const Attention& attention,
                                      const LayerActivations& saved) const {
  return {.heads = attention.heads,
          .input = saved.qkv,
          .angles = stream_.angles,
          .queryNorm = weights_[attention.queryNorm.weight],
          .keyNorm = weights_[attention.keyNorm.weight],
          .epsilon = attention.queryNorm.epsilon,
          .output = saved.rotatedQkv};
}

Matrix Transformer::getLoraWorkspace(const Lora& lora) const {
  return {stream_.lora.data, model_.dtype, stream_.lora.rows, lora.a.rows, lora.a.rows};
}

Matrix Transformer::getGradient(const Parameter& parameter) const {
  return model_.hasAdapter() ? Matrix{} : parameterGradients_[parameter];
}

// The LoRA term is written first, so that the sum is rounded once. Added to a rounded output, or
// merged into a rounded weight, a term below half an ULP would be lost.
void Transformer::applyLinear(const Linear& linear, Matrix input, Matrix output,
                              bool accumulate) const {
  if (const Lora& lora = linear.lora) {
    const Matrix loraHidden = getLoraWorkspace(lora);
    backend_.linear(input, weights_.getWeight(lora.computeA), loraHidden, /*accumulate=*/false);
    backend_.linear(loraHidden, weights_.getWeight(lora.computeB), output, accumulate);
    accumulate = true;
  }
  backend_.linear(input, weights_.getWeight(linear.weight), output, accumulate);
  if (const Matrix bias = weights_[linear.bias]) backend_.addBias(bias, output);
}

void Transformer::project(const Norm& inputNorm, const Linear& linear, Matrix output,
                          Matrix activated) const {
  if (!inputNorm.normalized && !linear.lora && !weights_[linear.bias]) {
    return backend_.project({inputNorm, weights_.getWeight(linear.weight), output, activated});
  }
  backend_.norm(inputNorm);
  applyLinear(linear, inputNorm.output, output, /*accumulate=*/false);
  if (activated) backend_.swiglu(output, activated);
}

// Recomputes A * input, which is cheap, so that no layer saves it.
void Transformer::loraBackward(const Lora& lora, Matrix input, Matrix outputGradient,
                               Matrix inputGradient) const {
  const Weight a = weights_.getWeight(lora.computeA);
  const Matrix loraHidden = getLoraWorkspace(lora);
  backend_.linear(input, a, loraHidden, /*accumulate=*/false);
  backend_.scale(loraHidden, model_.spec.adapter->scale);
  int64_t column = 0;
  for (const auto& [firstOutput, b] : lora.blocks) {
    backend_.linearWeightGradient(outputGradient.columns(firstOutput, b.rows),
                                  loraHidden.columns(column, b.cols), parameterGradients_[b]);
    column += b.cols;
  }

  const Matrix& loraHiddenGradient = loraHidden;
  backend_.linearBackward(outputGradient, weights_.getWeight(lora.computeB), loraHiddenGradient,
                          /*accumulate=*/false);
  backend_.linearWeightGradient(loraHiddenGradient, input, parameterGradients_[lora.a]);
  backend_.linearBackward(loraHiddenGradient, a, inputGradient, /*accumulate=*/false);
}

void Transformer::linearBackward(const Linear& linear, Matrix input, Matrix outputGradient,
                                 Matrix inputGradient) const {
  if (const Matrix weight = getGradient(linear.weight)) {
    backend_.linearWeightGradient(outputGradient, input, weight);
  }
  if (const Matrix bias = getGradient(linear.bias)) backend_.biasGradient(outputGradient, bias);
  const bool hasLora = static_cast<bool>(linear.lora);
  if (hasLora) loraBackward(linear.lora, input, outputGradient, inputGradient);
  backend_.linearBackward(outputGradient, weights_.getWeight(linear.weight), inputGradient,
                          /*accumulate=*/hasLora);
}

void Transformer::normBackward(const RmsNorm& norm, const NormActivations& saved) const {
  backend_.normBackward(createNorm(norm, saved), {gradients_.hidden, getGradient(norm.weight),
                                                  gradients_.residual, gradients_.rounded});
}

void Transformer::embed(const int32_t* tokens, const int32_t* positions) const {
  const Matrix& residual = stream_.residual;
  backend_.copyRows(weights_[model_.layout.embedding], tokens, residual, nullptr, residual.rows);
  backend_.computeRopeAngles(positions, model_.ropeFrequencies.data(), model_.spec.ropeScale,
                             stream_.angles);
}

void Transformer::forward(const Attention& attention, const Norm& inputNorm,
                          const LayerActivations& saved,
                          const AttentionKernel& runAttention) const {
  project(inputNorm, attention.qkv, saved.qkv, {});
  runAttention(createRope(attention, saved));
  applyLinear(attention.output, saved.attentionOutput, stream_.residual, /*accumulate=*/true);
}

void Transformer::backward(const Attention& attention, const LayerActivations& saved,
                           const int32_t* ends) const {
  linearBackward(attention.output, saved.attentionOutput, gradients_.rounded,
                 gradients_.attentionOutput);
  backend_.treeAttentionBackward(
      {attention.heads, saved.rotatedQkv, ends, saved.attentionOutput, saved.logSumExps},
      gradients_.attentionOutput, gradients_.qkv);
  backend_.applyRopeBackward(createRope(attention, saved),
                             {gradients_.qkv, getGradient(attention.queryNorm.weight),
                              getGradient(attention.keyNorm.weight)});
  linearBackward(attention.qkv, saved.inputNorm.output, gradients_.qkv, gradients_.hidden);
}

void Transformer::forward(const GatedMlp& mlp, const Norm& inputNorm,
                          const LayerActivations& saved) const {
  project(inputNorm, mlp.gateUp, saved.gateUp, saved.activated);
  applyLinear(mlp.down, saved.activated, stream_.residual, /*accumulate=*/true);
}

void Transformer::backward(const GatedMlp& mlp, const LayerActivations& saved) const {
  linearBackward(mlp.down, saved.activated, gradients_.rounded, gradients_.activated);
  backend_.swigluBackward(saved.gateUp, gradients_.activated);
  linearBackward(mlp.gateUp, saved.postAttentionNorm.output, saved.gateUp, gradients_.hidden);
}

void Transformer::forwardLayer(int32_t index, const LayerActivations& saved,
                               const AttentionKernel& runAttention) const {
  const Layer& layer = model_.layout.layers[index];
  const Norm mixerNorm = createNorm(layer.inputNorm, saved.inputNorm);
  std::visit([&](auto& mixer) { forward(mixer, mixerNorm, saved, runAttention); }, layer.mixer);
  const Norm mlpNorm = createNorm(layer.postAttentionNorm, saved.postAttentionNorm);
  std::visit([&](auto& mlp) { forward(mlp, mlpNorm, saved); }, layer.mlp);
}

void Transformer::backwardLayer(int32_t index, const LayerActivations& saved,
                                const int32_t* ends) const {
  const Layer& layer = model_.layout.layers[index];
  std::visit([&](auto& mlp) { backward(mlp, saved); }, layer.mlp);
  normBackward(layer.postAttentionNorm, saved.postAttentionNorm);
  std::visit([&](auto& mixer) { backward(mixer, saved, ends); }, layer.mixer);
  normBackward(layer.inputNorm, saved.inputNorm);
}

void Transformer::applyFinalNorm(const NormActivations& saved) const {
  backend_.norm(createNorm(model_.layout.finalNorm, saved));
}

void Transformer::finalNormBackward(const NormActivations& saved) const {
  backend_.zero(gradients_.residual.data, gradients_.residual.bytes());
  normBackward(model_.layout.finalNorm, saved);
}

void Transformer::computeLogits(Matrix hidden, Matrix logits) const {
  applyLinear(model_.layout.lmHead, hidden, logits, /*accumulate=*/false);
}

void Transformer::lmHeadBackward(Matrix hidden, Matrix logitGradient, Matrix hiddenGradient) const {
  linearBackward(model_.layout.lmHead, hidden, logitGradient, hiddenGradient);
  for (const auto& [firstToken, rows] : model_.layout.lmHeadRuns) {
    backend_.linearWeightGradient(logitGradient.columns(firstToken, rows.rows), hidden,
                                  parameterGradients_[rows]);
  }
}

}  // namespace cerl
