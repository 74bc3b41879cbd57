// The allocation order fixes the order of the gradient norm's summation, so changing it changes the
// trained weights: embedding, linear weights, LM head, biases, norms, LoRA factors.
#include "model/layout.h"

#include <ranges>

#include "model/check.h"
#include "model/memory.h"

namespace cerl {
namespace {

constexpr int64_t kAlignmentElements = 128;

// Allocates `tensors` contiguously, as one [rows, cols] matrix.
Parameter allocateParameter(ArrayLayout& array, int64_t rows, int64_t cols,
                            const std::vector<ParameterSpec>& tensors = {}) {
  const Parameter parameter{array.elementCount, rows, cols};
  int64_t offset = parameter.offset;
  for (const auto& [name, shape] : tensors) {
    array.tensors.push_back({name, offset, shape});
    offset += std::ranges::fold_left(shape, int64_t{1}, std::multiplies{});
  }
  array.elementCount += roundUp(rows * cols, kAlignmentElements);
  return parameter;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const ModelSpec& spec, const Shape& shape, Backend& backend)
      : spec_(spec), shape_(shape), backend_(backend), isUsed_(spec.parameters.size()) {}

  Layout build() && {
    layout_.layers.resize(spec_.layers.size());
    for (auto [layerSpec, layer] : std::views::zip(spec_.layers, layout_.layers)) {
      norms_.push_back({layer.inputNorm, layerSpec.inputNorm, shape_.hiddenSize});
      norms_.push_back({layer.postAttentionNorm, layerSpec.postAttentionNorm, shape_.hiddenSize});
      const auto declare = [&](const auto& sublayer) { declareParameters(sublayer, layer); };
      std::visit(declare, layerSpec.mixer);
      std::visit(declare, layerSpec.mlp);
    }
    norms_.push_back({layout_.finalNorm, spec_.finalNorm, shape_.hiddenSize});
    allocateMatrices();
    allocateVectors();
    check(!std::ranges::contains(isUsed_, false), "every entry of parameters must be used");
    if (spec_.adapter) allocateAdapter(*spec_.adapter);
    return std::move(layout_);
  }

 private:
  struct LinearEntry {
    Layer& layer;
    Linear& linear;
    const LinearSpec& spec;
    int64_t outputs;
    int64_t inputs;
  };

  struct NormEntry {
    RmsNorm& norm;
    NormSpec spec;
    int64_t size;
  };

  void declareParameters(const AttentionSpec& spec, Layer& layer) {
    Attention& attention = layer.mixer.emplace<Attention>();
    const Heads heads = attention.heads = spec.heads;
    const int64_t hiddenSize = shape_.hiddenSize;
    linears_.push_back({layer, attention.qkv, spec.qkv, heads.width(), hiddenSize});
    linears_.push_back({layer, attention.output, spec.output, hiddenSize, heads.queryWidth()});
    if (const auto& qkNorm = spec.qkNorm) {
      norms_.push_back({attention.queryNorm, {qkNorm->query, qkNorm->epsilon}, heads.size});
      norms_.push_back({attention.keyNorm, {qkNorm->key, qkNorm->epsilon}, heads.size});
    }
  }

  void declareParameters(const GatedMlpSpec& spec, Layer& layer) {
    GatedMlp& mlp = layer.mlp.emplace<GatedMlp>();
    const int64_t hiddenSize = shape_.hiddenSize;
    linears_.push_back({layer, mlp.gateUp, spec.gateUp, 2 * spec.intermediateSize, hiddenSize});
    linears_.push_back({layer, mlp.down, spec.down, hiddenSize, spec.intermediateSize});
  }

  // Marks the parameters as used. Concatenated along dimension 0, they must have `expectedShape`.
  std::vector<ParameterSpec> useParameters(const std::vector<ParameterIndex>& indices,
                                           const std::vector<int64_t>& expectedShape) {
    check(!indices.empty(), "weights must not be empty");
    checkEach(indices, 0, std::ssize(isUsed_) - 1, "a parameter index");
    std::vector<ParameterSpec> tensors;
    int64_t remainingRows = expectedShape[0];
    for (const ParameterIndex index : indices) {
      const auto& [name, shape] = tensors.emplace_back(spec_.parameters[index]);
      check(!isUsed_[index], (name + " must be used only once").c_str());
      isUsed_[index] = true;
      const std::string label = name + ".shape";
      checkLength(shape, std::ssize(expectedShape), label.c_str());
      const int64_t minRows = tensors.size() == indices.size() ? remainingRows : 1;
      checkRange(shape[0], minRows, remainingRows, (label + "[0]").c_str());
      remainingRows -= shape[0];
      if (shape.size() == 1) continue;
      checkRange(shape[1], expectedShape[1], expectedShape[1], (label + "[1]").c_str());
    }
    return tensors;
  }

  void allocatePacked(Parameter& weight) {
    weight.packedOffset = layout_.packedByteCount;
    if (spec_.sizedUnpacked) return;
    layout_.packedByteCount +=
        roundUp(backend_.getPackedBytes(weight.rows, weight.cols), Arena::kAlignment);
  }

  void allocateMatrices() {
    ArrayLayout& array = layout_.compute;
    const auto allocateTable = [&](ParameterIndex index) {
      return allocateParameter(array, shape_.getPaddedVocabSize(), shape_.hiddenSize,
                               useParameters({index}, {shape_.vocabSize, shape_.hiddenSize}));
    };
    const auto addLinearWeight = [&](Linear& linear, Parameter weight) {
      allocatePacked(weight);
      layout_.linearWeights.push_back(linear.weight = weight);
    };
    layout_.embedding = allocateTable(spec_.embedding);
    const Layer* previousLayer = nullptr;
    for (const auto& [layer, linear, spec, outputs, inputs] : linears_) {
      if (std::exchange(previousLayer, &layer) != &layer)
        layer.trainableOffset = array.elementCount;
      const auto tensors = useParameters(spec.weights, {outputs, inputs});
      addLinearWeight(linear, allocateParameter(array, outputs, inputs, tensors));
    }
    addLinearWeight(layout_.lmHead, isTied() ? layout_.embedding : allocateTable(spec_.lmHead));
    array.matrixElementCount = array.elementCount;
  }

  void allocateVectors() {
    const auto allocateVector = [&](const std::vector<ParameterIndex>& indices, int64_t size) {
      return allocateParameter(layout_.compute, 1, size, useParameters(indices, {size}));
    };
    for (const auto& [layer, linear, spec, outputs, inputs] : linears_) {
      if (!spec.biases.empty()) linear.bias = allocateVector(spec.biases, outputs);
    }
    for (const auto& [norm, spec, size] : norms_) {
      norm = {allocateVector({spec.weight}, size), spec.epsilon};
    }
  }

  void allocateLora(const AdapterSpec& adapter, const LinearEntry& entry) {
    Lora& lora = entry.linear.lora;
    std::vector<ParameterSpec> aTensors;
    int64_t firstOutput = 0;
    for (const ParameterIndex index : entry.spec.weights) {
      const int64_t rows = spec_.parameters[index].shape[0];
      const auto target = std::ranges::find(adapter.targets, index, &LoraTarget::weight);
      if (target != adapter.targets.end()) {
        const ParameterSpec b{target->bName, {rows, adapter.rank}};
        lora.blocks.push_back(
            {firstOutput, allocateParameter(layout_.adapter, rows, adapter.rank, {b})});
        aTensors.push_back({target->aName, {adapter.rank, entry.inputs}});
      }
      firstOutput += rows;
    }
    if (!lora) return;
    const int64_t rank = std::ssize(aTensors) * adapter.rank;
    lora.a = allocateParameter(layout_.adapter, rank, entry.inputs, aTensors);
    lora.computeA = allocateParameter(layout_.compute, rank, entry.inputs);
    lora.computeB = allocateParameter(layout_.compute, entry.outputs, rank);
    allocatePacked(lora.computeA);
    allocatePacked(lora.computeB);
    layout_.loras.push_back(lora);
    layout_.maxLoraRank = std::max(layout_.maxLoraRank, rank);
  }

  std::vector<TokenRun> allocateTokenRows(const TrainableRows& table) {
    const auto& [name, tokens] = table;
    const int64_t rows = std::ssize(tokens);
    const int64_t cols = shape_.hiddenSize;
    if (rows == 0) return {};
    const int64_t offset =
        allocateParameter(layout_.adapter, rows, cols, {{name, {rows, cols}}}).offset;
    std::vector<TokenRun> runs;
    for (int64_t row = 0; row < rows; row++) {
      if (row == 0 || tokens[row] != tokens[row - 1] + 1) {
        runs.push_back({tokens[row], {offset + row * cols, 0, cols}});
      }
      runs.back().rows.rows++;
    }
    return runs;
  }

  void allocateAdapter(const AdapterSpec& adapter) {
    ArrayLayout& array = layout_.adapter;
    const Layer* previousLayer = nullptr;
    for (const LinearEntry& entry : linears_) {
      Layer& layer = entry.layer;
      if (std::exchange(previousLayer, &layer) != &layer)
        layer.trainableOffset = array.elementCount;
      allocateLora(adapter, entry);
    }
    check(!array.tensors.empty() && array.tensors.size() == 2 * adapter.targets.size(),
          "adapter.targets must list one or more distinct weights of the layers' linear layers");
    layout_.embeddingRuns = allocateTokenRows(adapter.embeddingRows);
    layout_.lmHeadRuns = isTied() ? layout_.embeddingRuns : allocateTokenRows(adapter.lmHeadRows);
    array.matrixElementCount = array.elementCount;
  }

  bool isTied() const { return spec_.lmHead == spec_.embedding; }

  const ModelSpec& spec_;
  const Shape& shape_;
  Backend& backend_;
  Layout layout_;
  std::vector<bool> isUsed_;
  std::vector<LinearEntry> linears_;
  std::vector<NormEntry> norms_;
};

}  // namespace

Layout createLayout(const ModelSpec& spec, const Shape& shape, Backend& backend) {
  return LayoutBuilder(spec, shape, backend).build();
}

}  // namespace cerl
