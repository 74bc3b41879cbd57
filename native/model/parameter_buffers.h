// The weight, gradient and optimizer state arrays, and the AdamW step over them.
#pragma once

#include <optional>

#include "model/parameter_array.h"
#include "model/pool.h"
#include "model/shards.h"

namespace cerl {

// With an adapter, `base` is the frozen model and the other buffers have the adapter's layout.
enum class BufferKind { weights, reference, gradient, expAvg, expAvgSq, base };

struct BufferRequirements {
  bool optimizer;
  bool reference;
  // Offloads the moments and full fine-tuning's float32 weights to the host. Each update streams
  // them through the device in chunks.
  bool hostOptimizer;
  // Offloads full fine-tuning's reference weights to the host. A pass copies them into the pool.
  bool hostReference;
  // Shards the optimizer state across the ranks.
  bool sharded;
};

// The size and location of each array.
struct BufferSpecs {
  BufferSpecs(const Model& model, BufferRequirements requirements);

  ArraySpec computeWeights;
  ArraySpec master;
  ArraySpec reference;
  ArraySpec gradient;
  ArraySpec moment;
  int64_t referencePackedBytes = 0;
  int64_t chunkBufferBytes = 0;

  int64_t deviceBytes = 0;
  int64_t hostBytes = 0;
  int64_t stateBytes = 0;          // The part of both totals that only the optimizer step reads.
  int64_t referencePoolBytes = 0;  // Pool memory for offloaded reference weights.
};

class ParameterBuffers {
 public:
  ParameterBuffers(const Model& model, Pool& pool, BufferRequirements requirements)
      : model_(model), pool_(pool), specs_(model, requirements) {}

  // `offset` and `count` are in elements.
  void write(BufferKind kind, int64_t offset, StoredType type, const std::vector<uint8_t>& bytes);
  // For a sharded array this is collective, and only rank 0 receives the values.
  std::vector<float> read(BufferKind kind, int64_t offset, int64_t count);

  // `getWeights` and `getReferenceWeights` invalidate each other's result.
  ParameterBuffer getWeights();
  ParameterBuffer getReferenceWeights();
  ParameterBuffer getGradients();

  // Call when the gradients of `layer` and all later layers are final.
  void finishLayer(int32_t layer) { shards_.startReduce(getGradientData(), layer); }
  // Collective: reduces the gradients first. Call once before each update.
  double computeGradientNorm();
  void clearGradients();
  void update(AdamStep step);

 private:
  // Returns the highest-precision copy.
  ParameterArray& getArray(BufferKind kind);
  Range checkTrainableRange(int64_t offset, int64_t count) const;
  float* getGradientData() { return reinterpret_cast<float*>(getGradients().data); }
  void pack(ParameterBuffer buffer);
  ParameterBuffer packComputeWeights();
  ParameterBuffer applyAdapter(BufferKind kind);
  void updateRange(int64_t first, int64_t count, const AdamStep& step);

  const Model& model_;
  Backend& backend_ = *model_.backend;
  Pool& pool_;
  const BufferSpecs specs_;
  ParameterArray computeWeights_{backend_, specs_.computeWeights};
  // The float32 trainable weights, unless `computeWeights_` is float32.
  ParameterArray master_{backend_, specs_.master};
  ParameterArray reference_{backend_, specs_.reference};
  ParameterArray gradient_{backend_, specs_.gradient};
  ParameterArray expAvg_{backend_, specs_.moment};
  ParameterArray expAvgSq_{backend_, specs_.moment};
  Buffer packed_{backend_, model_.layout.packedByteCount};
  Buffer referencePacked_{backend_, specs_.referencePackedBytes};
  Buffer chunkBuffer_{backend_, specs_.chunkBufferBytes};  // Stages each offloaded array's chunk.
  bool isPackedStale_ = true;
  bool isReferenceStale_ = true;
  std::optional<BufferKind> appliedAdapter_;  // The adapter currently in `computeWeights_`.
  // Declared last, so that its transfers end before the arrays are freed.
  Shards shards_{model_, specs_.moment.sharded};
};

}  // namespace cerl
