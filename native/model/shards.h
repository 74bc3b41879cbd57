// ZeRO-style data parallelism. Each rank owns one contiguous shard of the trainable parameters: it
// receives the reduced gradient, stores the optimizer state and broadcasts the updated weights. A
// single process owns all parameters and does not communicate.
#pragma once

#include "model/collective.h"
#include "model/parameter_array.h"
#include "model/transformer.h"

namespace cerl {

// A half-open range of elements.
struct Range {
  int64_t first;
  int64_t end;

  int64_t count() const { return std::max<int64_t>(end - first, 0); }
  Range intersect(Range range) const {
    return {std::max(first, range.first), std::min(end, range.end)};
  }
};

// All ranks make the same calls, except that `startReduce` is optional.
class Shards {
 public:
  // If `sharded` is false, the world size is 1.
  Shards(const Model& model, bool sharded);

  static Range getShard(const Model& model, int32_t rank, int32_t worldSize);
  Range localShard() const { return getShard(model_, rank_, worldSize_); }

  // Call when the gradients of `layer` and all later layers are final.
  void startReduce(float* gradient, int32_t layer);
  // On return, the local shard of `gradient` is the sum over all ranks.
  void finishReduce(float* gradient);
  // Waits for the started transfers and resets the reduction, whether or not it is complete.
  void resetReduce();

  // The result is bit-identical on all ranks.
  double allReduce(double value) const;
  // Fills the non-local shards of an unsharded `array` from their owners.
  void allGather(ParameterArray& array);
  // Gathers `range` of a sharded array on rank 0. Other ranks return no values.
  std::vector<float> gatherRange(ParameterArray& shard, Range range) const;

 private:
  void startReduce(float* gradient, Range range);

  const Model& model_;
  const int32_t rank_;
  const int32_t worldSize_;
  const std::unique_ptr<Collective> collective_;
  // The offset of each layer's trainable matrices, then the end of the range whose gradients are
  // final once the last layer's are.
  std::vector<int64_t> layerStarts_;
  int32_t pendingLayerCount_;
};

}  // namespace cerl
