// The forward and backward passes. Rollout and training differ only in their attention kernel.
#pragma once

#include "model/layout.h"
#include "model/memory.h"

namespace cerl {

// The state that is immutable while an engine is open.
struct Model {
  Model(ModelSpec modelSpec, Dtype dtype, int32_t threads);

  bool hasAdapter() const { return spec.adapter.has_value(); }

  const ModelSpec spec;
  const Shape shape = computeShape(spec);
  const Dtype dtype;
  const std::unique_ptr<Backend> backend;
  const Layout layout = createLayout(spec, shape, *backend);
  DeviceList<float> ropeFrequencies{*backend};
};

struct NormActivations {
  Matrix output;
  Matrix normalized;
  Matrix scales;
};

struct LayerActivations {
  NormActivations inputNorm;
  Matrix qkv;
  Matrix rotatedQkv;
  Matrix attentionOutput;
  Matrix logSumExps;
  NormActivations postAttentionNorm;
  Matrix gateUp;
  Matrix activated;
};

// The residual stream, [rows, hidden] in float32, and its rows' RoPE angles.
struct ResidualStream {
  Matrix residual;
  Matrix angles;
  Matrix lora;  // Workspace for LoRA's A * input and its gradient.
};

// The residual stream's gradient and the backward pass's workspace.
struct ActivationGradients {
  Matrix residual;
  Matrix rounded;  // `residual` in the compute dtype, as a GEMM input.
  Matrix hidden;
  Matrix activated;
  Matrix attentionOutput;
  Matrix qkv;
};

NormActivations allocateNormActivations(const Model& model, Arena& arena, int64_t rowCount,
                                        bool saveForBackward);
LayerActivations allocateLayerActivations(const Model& model, Arena& arena, int64_t rowCount,
                                          bool saveForBackward);
ResidualStream allocateResidualStream(const Model& model, Arena& arena, int64_t rowCount);

// One pass over `stream` with `weights`. Only the backward pass uses the two sets of gradients.
class Transformer {
 public:
  // Applies RoPE and attention, and writes LayerActivations::attentionOutput.
  using AttentionKernel = std::function<void(const RopeArguments&)>;

  Transformer(const Model& model, ParameterBuffer weights, ResidualStream stream,
              ActivationGradients gradients = {}, ParameterBuffer parameterGradients = {})
      : model_(model),
        weights_(weights),
        stream_(stream),
        gradients_(gradients),
        parameterGradients_(parameterGradients) {}

  void embed(const int32_t* tokens, const int32_t* positions) const;
  void forwardLayer(int32_t index, const LayerActivations& saved,
                    const AttentionKernel& runAttention) const;
  void applyFinalNorm(const NormActivations& saved) const;
  void computeLogits(Matrix hidden, Matrix logits) const;

  // These accumulate the trainable parameters' gradients into `parameterGradients`.
  void lmHeadBackward(Matrix hidden, Matrix logitGradient, Matrix hiddenGradient) const;
  // Its input is `gradients.hidden`.
  void finalNormBackward(const NormActivations& saved) const;
  void backwardLayer(int32_t index, const LayerActivations& saved, const int32_t* ends) const;

 private:
  // One overload for each kind of sublayer. It reads `inputNorm`'s output and adds to the residual.
  void forward(const Attention& attention, const Norm& inputNorm, const LayerActivations& saved,
               const AttentionKernel& runAttention) const;
  void forward(const GatedMlp& mlp, const Norm& inputNorm, const LayerActivations& saved) const;
  // These compute `gradients.hidden` from `gradients.rounded`.
  void backward(const Attention& attention, const LayerActivations& saved,
                const int32_t* ends) const;
  void backward(const GatedMlp& mlp, const LayerActivations& saved) const;

  Norm createNorm(const RmsNorm& norm, const NormActivations& saved) const;
  RopeArguments createRope(const Attention& attention, const LayerActivations& saved) const;
  void applyLinear(const Linear& linear, Matrix input, Matrix output, bool accumulate) const;
  // See `Projection`.
  void project(const Norm& inputNorm, const Linear& linear, Matrix output, Matrix activated) const;
  Matrix getLoraWorkspace(const Lora& lora) const;
  // Absent for a frozen parameter.
  Matrix getGradient(const Parameter& parameter) const;
  void loraBackward(const Lora& lora, Matrix input, Matrix outputGradient,
                    Matrix inputGradient) const;
  void linearBackward(const Linear& linear, Matrix input, Matrix outputGradient,
                      Matrix inputGradient) const;
  void normBackward(const RmsNorm& norm, const NormActivations& saved) const;

  const Model& model_;
  Backend& backend_ = *model_.backend;
  const ParameterBuffer weights_;
  const ResidualStream stream_;
  const ActivationGradients gradients_;
  const ParameterBuffer parameterGradients_;
};

}  // namespace cerl
