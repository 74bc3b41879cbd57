// The offset of each parameter in a flat array. Gradients and optimizer moments have the layout of
// the trainable parameters.
#pragma once

#include "model/backend.h"
#include "model/spec.h"

namespace cerl {

// `rows` is 0 for a parameter that the model does not have.
struct Parameter {
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t packedOffset = 0;  // In bytes. Only for the weight of a linear layer.
};

// The LoRA factors of a fused linear layer. They take two GEMMs for any number of targets.
struct Lora {
  struct Block {
    int64_t firstOutput;
    Parameter b;
  };

  // In the adapter array:
  Parameter a;  // Each block's A, concatenated by rows.
  std::vector<Block> blocks;
  // Derived from those, in the compute array:
  Parameter computeA;
  Parameter computeB;  // [outputs, a.rows]: block diagonal, with each block's B times the scale.

  explicit operator bool() const { return !blocks.empty(); }
};

// Adapter rows that replace the embedding or LM head rows of consecutive tokens.
struct TokenRun {
  int32_t firstToken;
  Parameter rows;
};

struct Linear {
  Parameter weight;
  Parameter bias;
  Lora lora;
};

struct RmsNorm {
  Parameter weight;
  float epsilon = 0;
};

struct Attention {
  Heads heads;
  Linear qkv;
  Linear output;
  RmsNorm queryNorm;
  RmsNorm keyNorm;
};

struct GatedMlp {
  Linear gateUp;
  Linear down;
};

struct Layer {
  RmsNorm inputNorm;
  std::variant<Attention> mixer;
  RmsNorm postAttentionNorm;
  std::variant<GatedMlp> mlp;
  int64_t trainableOffset = 0;  // Where its matrices start in the trainable array.
};

struct NamedTensor {
  std::string name;
  int64_t offset;
  std::vector<int64_t> shape;
};

struct ArrayLayout {
  std::vector<NamedTensor> tensors;  // By ascending offset.
  int64_t matrixElementCount = 0;    // Matrices precede vectors, which have no weight decay.
  int64_t elementCount = 0;
};

struct Layout {
  Parameter embedding;
  Linear lmHead;  // Its weight is `embedding` if they are tied.
  std::vector<Layer> layers;
  RmsNorm finalNorm;

  std::vector<TokenRun> embeddingRuns;
  std::vector<TokenRun> lmHeadRuns;
  std::vector<Lora> loras;
  int64_t maxLoraRank = 0;  // The maximum of Lora::a.rows.

  ArrayLayout compute;  // The weights that the kernels read, in the compute dtype.
  ArrayLayout adapter;
  std::vector<Parameter> linearWeights;
  int64_t packedByteCount = 0;

  const ArrayLayout& trainable() const { return adapter.elementCount > 0 ? adapter : compute; }
};

// Throws if a parameter of `spec` has the wrong shape or is not used exactly once.
Layout createLayout(const ModelSpec& spec, const Shape& shape, Backend& backend);

// A non-owning view of a flat array, indexed by `Parameter`.
struct ParameterBuffer {
  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  char* packed = nullptr;

  Matrix operator[](const Parameter& parameter) const {
    if (parameter.rows == 0) return {};
    char* first = data + parameter.offset * getElementBytes(dtype);
    return {first, dtype, parameter.rows, parameter.cols, parameter.cols};
  }

  Weight getWeight(const Parameter& parameter) const {
    return {(*this)[parameter], packed ? packed + parameter.packedOffset : nullptr};
  }
};

}  // namespace cerl
