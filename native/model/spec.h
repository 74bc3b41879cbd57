// A decoder-only model, layer by layer. lib/addon/model-spec.ts documents the fields.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/views.h"

namespace cerl {

using ParameterIndex = int32_t;

struct ParameterSpec {
  std::string name;  // Opaque: only returned to the caller and quoted in errors.
  std::vector<int64_t> shape;
};

struct NormSpec {
  ParameterIndex weight;
  float epsilon;
};

struct LinearSpec {
  std::vector<ParameterIndex> weights;
  std::vector<ParameterIndex> biases;
};

struct QkNormSpec {
  ParameterIndex query;
  ParameterIndex key;
  float epsilon;
};

struct AttentionSpec {
  Heads heads;
  LinearSpec qkv;
  LinearSpec output;
  std::optional<QkNormSpec> qkNorm;
};

struct GatedMlpSpec {
  int32_t intermediateSize;
  LinearSpec gateUp;
  LinearSpec down;
};

struct LayerSpec {
  NormSpec inputNorm;
  std::variant<AttentionSpec> mixer;
  NormSpec postAttentionNorm;
  std::variant<GatedMlpSpec> mlp;
};

struct LoraTarget {
  ParameterIndex weight;
  std::string aName;
  std::string bName;
};

struct TrainableRows {
  std::string name;
  std::vector<int32_t> tokens;
};

struct AdapterSpec {
  int32_t rank;
  float scale;
  std::vector<LoraTarget> targets;
  TrainableRows embeddingRows;
  TrainableRows lmHeadRows;
};

struct ModelSpec {
  std::vector<ParameterSpec> parameters;
  std::vector<LayerSpec> layers;
  ParameterIndex embedding;
  NormSpec finalNorm;
  ParameterIndex lmHead;
  std::vector<float> ropeFrequencies;
  float ropeScale;
  int32_t tokenizerSize;
  std::optional<AdapterSpec> adapter;
  bool sizedUnpacked;
};

// The dimensions that all layers share. They use one back end, attention plan and workspace.
struct Shape {
  int32_t layerCount;
  int32_t hiddenSize;
  int32_t intermediateSize;
  Heads heads;
  int32_t vocabSize;
  int32_t tokenizerSize;
  bool hasQkNorm;  // In any layer.

  // The logits' column count, aligned for GEMMs.
  int64_t getPaddedVocabSize() const { return roundUp(vocabSize, 16); }
};

// Validates the dimensions of `spec`. `createLayout` validates each parameter's shape against them.
Shape computeShape(const ModelSpec& spec);

}  // namespace cerl
