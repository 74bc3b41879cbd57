#include "model/shards.h"

#include "model/mpi.h"

namespace cerl {

// A multiple of the optimizer kernels' block size.
constexpr int64_t kShardMultiple = 128;

Shards::Shards(const Model& model, bool sharded)
    : model_(model),
      rank_(sharded ? mpi::rank() : 0),
      worldSize_(sharded ? mpi::ranks() : 1),
      collective_(sharded ? openCollective(*model.backend) : nullptr),
      pendingLayerCount_(model.shape.layerCount) {
  const Layout& layout = model.layout;
  for (const Layer& layer : layout.layers) layerStarts_.push_back(layer.trainableOffset);
  // The last range includes the LM head, whose gradient is final before any layer's. It excludes an
  // adapter's embedding rows, whose gradient is final last.
  layerStarts_.push_back(layout.embeddingRuns.empty() ? layout.trainable().matrixElementCount
                                                      : layout.embeddingRuns.front().rows.offset);
}

Range Shards::getShard(const Model& model, int32_t rank, int32_t worldSize) {
  const int64_t elementCount = model.layout.trainable().elementCount;
  const int64_t shardSize = roundUp(divideUp(elementCount, worldSize), kShardMultiple);
  return {std::min(rank * shardSize, elementCount), std::min((rank + 1) * shardSize, elementCount)};
}

void Shards::startReduce(float* gradient, Range range) {
  for (int32_t owner = 0; owner < worldSize_; owner++) {
    const Range part = range.intersect(getShard(model_, owner, worldSize_));
    if (part.count() > 0) collective_->startReduce(gradient + part.first, part.count(), owner);
  }
}

void Shards::startReduce(float* gradient, int32_t layer) {
  if (!collective_) return;
  for (; pendingLayerCount_ > layer; pendingLayerCount_--) {
    startReduce(gradient,
                Range{layerStarts_[pendingLayerCount_ - 1], layerStarts_[pendingLayerCount_]});
  }
}

void Shards::finishReduce(float* gradient) {
  if (!collective_) return;
  startReduce(gradient, 0);
  startReduce(gradient, Range{0, layerStarts_.front()});
  startReduce(gradient, Range{layerStarts_.back(), model_.layout.trainable().elementCount});
  resetReduce();
}

void Shards::resetReduce() {
  if (collective_) collective_->wait();
  pendingLayerCount_ = model_.shape.layerCount;
}

double Shards::allReduce(double value) const {
  if (!collective_) return value;
  const auto* bytes = reinterpret_cast<const uint8_t*>(&value);
  double sum = 0;
  for (const std::vector<uint8_t>& message : mpi::allGather({bytes, bytes + sizeof value})) {
    memcpy(&value, message.data(), sizeof value);
    sum += value;
  }
  return sum;
}

void Shards::allGather(ParameterArray& array) {
  if (!collective_) return;
  for (int32_t owner = 0; owner < worldSize_; owner++) {
    const Range shard = getShard(model_, owner, worldSize_);
    const int64_t bytes = shard.count() * getElementBytes(array.spec().dtype);
    if (bytes > 0) collective_->startBroadcast(array.getPointer(shard.first), bytes, owner);
  }
  collective_->wait();
}

std::vector<float> Shards::gatherRange(ParameterArray& shard, Range range) const {
  const Range localRange = range.intersect(localShard());
  std::vector<float> values;
  if (localRange.count() > 0)
    values = shard.read(localRange.first - localShard().first, localRange.count());
  if (rank_ != 0) {
    if (!values.empty()) mpi::send(values, 0);
    return {};
  }
  values.resize(range.count());
  for (int32_t owner = 1; owner < worldSize_; owner++) {
    const Range part = range.intersect(getShard(model_, owner, worldSize_));
    if (part.count() > 0) mpi::receive(&values[part.first - range.first], part.count(), owner);
  }
  return values;
}

}  // namespace cerl
