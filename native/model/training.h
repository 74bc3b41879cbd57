// Forward, fused loss and backward over a packed tree.
#pragma once

#include "model/pool.h"

namespace cerl {

struct PackedBatch {
  std::vector<int32_t> tokens;  // Depth first.
  std::vector<int32_t> positions;
  std::vector<int32_t> ends;        // The exclusive end of each token's subtree.
  std::vector<int32_t> targetRows;  // The rows that have targets, ascending.
  std::vector<float> temperatures;  // One per target row.
  std::vector<int32_t> targetStarts;
  std::vector<Target> targets;
  LossSpec lossSpec;
};

struct PassSettings {
  int64_t logitRows;           // The maximum number of rows whose logits exist at once.
  bool gradientCheckpointing;  // Recompute each layer from its saved input.
};

class Training {
 public:
  // Called after each layer's backward pass, from the last layer to the first.
  using LayerCallback = std::function<void(int32_t layer)>;

  Training(const Model& model, Pool& pool) : model_(model), pool_(pool) {}

  static int64_t getPoolBytes(const Model& model, PassSettings settings, int64_t rowCount,
                              bool saveForBackward);

  // Accumulates the loss's gradient into `gradients`. If that is null, only scores the targets.
  std::vector<TargetResult> run(ParameterBuffer weights, ParameterBuffer gradients,
                                const PackedBatch& batch, PassSettings settings,
                                const LayerCallback& onLayerDone);

 private:
  struct Pass;
  void forwardLayer(const Pass& pass, int32_t layer);
  void computeLoss(const Pass& pass);
  void backward(const Pass& pass, const LayerCallback& onLayerDone);
  void embedBackward(const Pass& pass);

  const Model& model_;
  Backend& backend_ = *model_.backend;
  Pool& pool_;
  DeviceList<int32_t> tokens_{backend_};
  DeviceList<int32_t> positions_{backend_};
  DeviceList<int32_t> ends_{backend_};
  DeviceList<int32_t> rowsByToken_{backend_};
  DeviceList<int32_t> targetRows_{backend_};
  DeviceList<float> temperatures_{backend_};
  DeviceList<int32_t> targetStarts_{backend_};
  DeviceList<Target> targets_{backend_};
  DeviceList<TargetResult> results_{backend_};
};

}  // namespace cerl
