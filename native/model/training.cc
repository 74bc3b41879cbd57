#include "model/training.h"

#include <numeric>

#include "model/check.h"

namespace cerl {
namespace {

struct Activations {
  ResidualStream stream;
  std::vector<LayerActivations> layers;  // One per layer, or one shared by all layers.
  std::vector<Matrix> layerInputs;       // Only with gradient checkpointing.
  NormActivations finalNorm;
  ActivationGradients gradients;
  // For one chunk of target rows:
  Matrix hidden;
  Matrix logits;
  Matrix logitGradient;
  Matrix hiddenGradient;

  const LayerActivations& getLayer(int32_t index) const { return layers[index % layers.size()]; }
};

Activations allocateActivations(const Model& model, PassSettings settings, Arena& arena,
                                int64_t rowCount, bool saveForBackward) {
  const Shape& shape = model.shape;
  Activations activations;
  activations.stream = allocateResidualStream(model, arena, rowCount);
  for (int32_t layer = 0; layer < shape.layerCount; layer++) {
    if (layer == 0 || (saveForBackward && !settings.gradientCheckpointing)) {
      activations.layers.push_back(
          allocateLayerActivations(model, arena, rowCount, saveForBackward));
    }
    if (saveForBackward && settings.gradientCheckpointing) {
      activations.layerInputs.push_back(arena.allocate(Dtype::float32, rowCount, shape.hiddenSize));
    }
  }
  activations.finalNorm = allocateNormActivations(model, arena, rowCount, saveForBackward);

  const int64_t chunkRows = std::min(rowCount, settings.logitRows);
  activations.hidden = arena.allocate(model.dtype, chunkRows, shape.hiddenSize);
  activations.logits = arena.allocate(Dtype::float32, chunkRows, shape.getPaddedVocabSize());
  if (saveForBackward) {
    activations.logitGradient = arena.allocate(model.dtype, chunkRows, shape.getPaddedVocabSize());
    activations.hiddenGradient = arena.allocate(model.dtype, chunkRows, shape.hiddenSize);
    activations.gradients = {
        .residual = arena.allocate(Dtype::float32, rowCount, shape.hiddenSize),
        .rounded = arena.allocate(model.dtype, rowCount, shape.hiddenSize),
        .hidden = arena.allocate(model.dtype, rowCount, shape.hiddenSize),
        .activated = arena.allocate(model.dtype, rowCount, shape.intermediateSize),
        .attentionOutput = arena.allocate(model.dtype, rowCount, shape.heads.queryWidth()),
        .qkv = arena.allocate(model.dtype, rowCount, shape.heads.width())};
  }
  return activations;
}

void validateBatch(const PackedBatch& batch, const Shape& shape) {
  const int64_t rowCount = std::ssize(batch.tokens);
  const int64_t targetRowCount = std::ssize(batch.targetRows);
  check(targetRowCount > 0, "targetRows must not be empty");
  checkLength(batch.positions, rowCount, "positions");
  checkLength(batch.ends, rowCount, "ends");
  checkLength(batch.temperatures, targetRowCount, "temperatures");
  checkEach(batch.tokens, 0, shape.vocabSize - 1, "tokens[i]");
  checkEach(batch.positions, 0, rowCount - 1, "positions[i]");
  checkStarts(batch.targetStarts, targetRowCount, std::ssize(batch.targets), 1, "targetStarts");

  std::vector<int64_t> ancestorEnds = {rowCount};
  for (int64_t row = 0; row < rowCount; row++) {
    while (ancestorEnds.back() <= row) ancestorEnds.pop_back();
    checkRange(batch.ends[row], row + 1, ancestorEnds.back(), "ends[i]");
    ancestorEnds.push_back(batch.ends[row]);
  }
  for (int64_t index = 0; index < targetRowCount; index++) {
    const int64_t minRow = index == 0 ? 0 : batch.targetRows[index - 1] + 1;
    checkRange(batch.targetRows[index], minRow, rowCount - 1, "targetRows[i]");
    check(batch.temperatures[index] > 0, "temperatures[i] must be > 0");
  }
  for (const Target& target : batch.targets) {
    checkRange(target.token, 0, shape.tokenizerSize - 1, "targets[i].token");
  }
}

}  // namespace

int64_t Training::getPoolBytes(const Model& model, PassSettings settings, int64_t rowCount,
                               bool saveForBackward) {
  Arena counter;
  allocateActivations(model, settings, counter, rowCount, saveForBackward);
  return counter.usedBytes();
}

struct Training::Pass : Activations {
  const PackedBatch& batch;
  const ParameterBuffer parameterGradients;  // Null when only scoring.
  const Transformer transformer;
};

void Training::forwardLayer(const Pass& pass, int32_t layer) {
  const LayerActivations& saved = pass.getLayer(layer);
  pass.transformer.forwardLayer(layer, saved, [&](const RopeArguments& rope) {
    backend_.applyRope(rope);
    backend_.treeAttention(
        {rope.heads, rope.output, ends_.data(), saved.attentionOutput, saved.logSumExps});
  });
}

void Training::computeLoss(const Pass& pass) {
  const Matrix& streamGradient = pass.gradients.hidden;
  if (pass.parameterGradients.data) backend_.zero(streamGradient.data, streamGradient.bytes());

  const int64_t rowCount = std::ssize(pass.batch.targetRows);
  for (int64_t first = 0; first < rowCount; first += pass.hidden.rows) {
    const int64_t count = std::min(pass.hidden.rows, rowCount - first);
    const int32_t* rows = targetRows_.data() + first;
    const Matrix hidden = pass.hidden.slice(0, count);
    const Loss loss{.logits = pass.logits.slice(0, count),
                    .tokenizerSize = model_.shape.tokenizerSize,
                    .temperatures = temperatures_.data() + first,
                    .targetStarts = targetStarts_.data() + first,
                    .targets = targets_.data(),
                    .lossSpec = pass.batch.lossSpec,
                    .results = results_.data(),
                    .gradient = pass.logitGradient.slice(0, count)};
    backend_.copyRows(pass.finalNorm.output, rows, hidden, nullptr, count);
    pass.transformer.computeLogits(hidden, loss.logits);
    backend_.loss(loss);
    if (!pass.parameterGradients.data) continue;

    const Matrix hiddenGradient = pass.hiddenGradient.slice(0, count);
    pass.transformer.lmHeadBackward(hidden, loss.gradient, hiddenGradient);
    backend_.copyRows(hiddenGradient, nullptr, streamGradient, rows, count);
  }
}

void Training::backward(const Pass& pass, const LayerCallback& onLayerDone) {
  const Matrix& residual = pass.stream.residual;
  pass.transformer.finalNormBackward(pass.finalNorm);
  for (int32_t layer = model_.shape.layerCount - 1; layer >= 0; layer--) {
    if (!pass.layerInputs.empty()) {
      backend_.copyRows(pass.layerInputs[layer], nullptr, residual, nullptr, residual.rows);
      forwardLayer(pass, layer);
    }
    pass.transformer.backwardLayer(layer, pass.getLayer(layer), ends_.data());
    onLayerDone(layer);
  }
  embedBackward(pass);
}

void Training::embedBackward(const Pass& pass) {
  const Layout& layout = model_.layout;
  Parameter table = layout.embedding;
  std::vector<int32_t> tableRows = pass.batch.tokens;
  if (model_.hasAdapter()) {
    const std::vector<int32_t>& trainableTokens = model_.spec.adapter->embeddingRows.tokens;
    if (trainableTokens.empty()) return;
    table = {layout.embeddingRuns.front().rows.offset, std::ssize(trainableTokens), table.cols};
    for (int32_t& row : tableRows) {
      const auto found = std::ranges::find(trainableTokens, row);
      row = found == trainableTokens.end() ? -1 : found - trainableTokens.begin();
    }
  }

  // Sorting gives each embedding row one writer and a deterministic summation order.
  std::vector<int32_t> rows(tableRows.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, [&](int32_t row) { return tableRows[row]; });
  std::ranges::sort(tableRows);
  backend_.addRows(pass.gradients.residual, rowsByToken_.assign(rows),
                   pass.parameterGradients[table], tokens_.assign(tableRows));
}

std::vector<TargetResult> Training::run(ParameterBuffer weights, ParameterBuffer gradients,
                                        const PackedBatch& batch, PassSettings settings,
                                        const LayerCallback& onLayerDone) {
  validateBatch(batch, model_.shape);
  const int64_t rowCount = std::ssize(batch.tokens);
  const bool saveForBackward = gradients.data != nullptr;
  Arena arena =
      pool_.allocateActivations(getPoolBytes(model_, settings, rowCount, saveForBackward));
  Activations activations = allocateActivations(model_, settings, arena, rowCount, saveForBackward);
  const Transformer transformer(model_, weights, activations.stream, activations.gradients,
                                gradients);
  const Pass pass{std::move(activations), batch, gradients, transformer};

  ends_.assign(batch.ends);
  targetRows_.assign(batch.targetRows);
  temperatures_.assign(batch.temperatures);
  targetStarts_.assign(batch.targetStarts);
  targets_.assign(batch.targets);
  results_.reserve(std::ssize(batch.targets));
  // Reserved here because, on a GPU, reallocating during backward would block on the reduction.
  if (saveForBackward) rowsByToken_.reserve(rowCount);

  transformer.embed(tokens_.assign(batch.tokens), positions_.assign(batch.positions));
  for (int32_t layer = 0; layer < model_.shape.layerCount; layer++) {
    if (!pass.layerInputs.empty()) {
      backend_.copyRows(pass.stream.residual, nullptr, pass.layerInputs[layer], nullptr, rowCount);
    }
    forwardLayer(pass, layer);
  }
  transformer.applyFinalNorm(pass.finalNorm);
  computeLoss(pass);
  if (saveForBackward) backward(pass, onLayerDone);
  return downloadValues(backend_, results_.data(), std::ssize(batch.targets));
}

}  // namespace cerl
