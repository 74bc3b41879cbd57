#include "model/spec.h"

#include "model/check.h"

namespace cerl {
namespace {

constexpr int64_t kMaxLayerCount = 1024;
constexpr int64_t kMaxHeadCount = 1024;
constexpr int64_t kMaxHeadDim = 1024;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxVocabSize = 1 << 24;

// The first layer of a kind sets `dimension`, and later layers must match it.
void mergeDimension(int32_t& dimension, int64_t value, int64_t max, const char* name) {
  checkRange(value, dimension ? dimension : 1, dimension ? dimension : max, name);
  dimension = value;
}

void mergeDimensions(Shape& shape, const AttentionSpec& attention) {
  const auto [queries, keyValues, size] = attention.heads;
  mergeDimension(shape.heads.queries, queries, kMaxHeadCount, "numAttentionHeads");
  mergeDimension(shape.heads.keyValues, keyValues, queries, "numKeyValueHeads");
  mergeDimension(shape.heads.size, size, kMaxHeadDim, "headDim");
  check(queries % keyValues == 0, "numAttentionHeads must be a multiple of numKeyValueHeads");
  check(size % 2 == 0, "headDim must be even");
  shape.hasQkNorm |= attention.qkNorm.has_value();
}

void mergeDimensions(Shape& shape, const GatedMlpSpec& mlp) {
  mergeDimension(shape.intermediateSize, mlp.intermediateSize, kMaxWidth, "intermediateSize");
}

}  // namespace

Shape computeShape(const ModelSpec& spec) {
  checkRange(spec.embedding, 0, std::ssize(spec.parameters) - 1, "embedding");
  const std::vector<int64_t>& embeddingShape = spec.parameters[spec.embedding].shape;
  checkLength(embeddingShape, 2, "embedding.shape");
  Shape shape{};
  mergeDimension(shape.layerCount, std::ssize(spec.layers), kMaxLayerCount, "layers.length");
  mergeDimension(shape.vocabSize, embeddingShape[0], kMaxVocabSize, "embedding.shape[0]");
  mergeDimension(shape.hiddenSize, embeddingShape[1], kMaxWidth, "embedding.shape[1]");
  mergeDimension(shape.tokenizerSize, spec.tokenizerSize, shape.vocabSize, "tokenizerSize");
  const auto merge = [&](const auto& sublayer) { mergeDimensions(shape, sublayer); };
  for (const LayerSpec& layer : spec.layers) {
    std::visit(merge, layer.mixer);
    std::visit(merge, layer.mlp);
  }
  checkLength(spec.ropeFrequencies, shape.heads.size / 2, "ropeFrequencies");
  if (const auto& adapter = spec.adapter) {
    checkRange(adapter->rank, 1, kMaxWidth, "adapter.rank");
    checkEach(adapter->embeddingRows.tokens, 0, shape.vocabSize - 1, "embeddingRows.tokens[i]");
    checkEach(adapter->lmHeadRows.tokens, 0, shape.vocabSize - 1, "lmHeadRows.tokens[i]");
  }
  return shape;
}

}  // namespace cerl
