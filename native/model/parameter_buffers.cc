#include "model/parameter_buffers.h"

#include "model/check.h"
#include "model/mpi.h"

namespace cerl {
namespace {

constexpr int64_t kMaxChunkElements = 1 << 22;
constexpr int64_t kOptimizerArrayCount = 3;  // The float32 weights and two moments.

}  // namespace

BufferSpecs::BufferSpecs(const Model& model, BufferRequirements requirements) {
  const Layout& layout = model.layout;
  const int64_t trainableCount = layout.trainable().elementCount;
  computeWeights = {layout.compute.elementCount, model.dtype};
  if (requirements.optimizer) {
    gradient = {trainableCount};
    int64_t localCount = trainableCount;
    if (requirements.sharded)
      localCount = Shards::getShard(model, mpi::rank(), mpi::ranks()).count();
    moment = {localCount, Dtype::float32, requirements.hostOptimizer, requirements.sharded};
    if (model.dtype != Dtype::float32) master = moment;
    if (requirements.hostOptimizer) {
      chunkBufferBytes =
          kOptimizerArrayCount * std::min(trainableCount, kMaxChunkElements) * sizeof(float);
    }
  }
  if (model.hasAdapter()) {
    master = {trainableCount};
    if (requirements.reference) reference = {trainableCount};
  } else if (requirements.reference) {
    reference = {trainableCount, model.dtype, requirements.hostReference};
    if (!requirements.hostReference) referencePackedBytes = layout.packedByteCount;
  }

  deviceBytes = layout.packedByteCount + referencePackedBytes + chunkBufferBytes;
  for (const ArraySpec& spec : {computeWeights, master, reference, gradient, moment, moment}) {
    (spec.onHost ? hostBytes : deviceBytes) += spec.bytes();
  }
  stateBytes = 2 * moment.bytes() + (model.hasAdapter() ? 0 : master.bytes());
  if (reference.onHost) referencePoolBytes = reference.bytes() + layout.packedByteCount;
}

ParameterArray& ParameterBuffers::getArray(BufferKind kind) {
  if (kind == BufferKind::weights) return master_ ? master_ : computeWeights_;
  if (kind == BufferKind::reference) return reference_;
  if (kind == BufferKind::gradient) return gradient_;
  if (kind == BufferKind::expAvg) return expAvg_;
  if (kind == BufferKind::expAvgSq) return expAvgSq_;
  check(model_.hasAdapter(), "the base buffer requires an adapter");
  return computeWeights_;
}

Range ParameterBuffers::checkTrainableRange(int64_t offset, int64_t count) const {
  const int64_t elementCount = model_.layout.trainable().elementCount;
  checkRange(count, 1, elementCount, "count");
  checkRange(offset, 0, elementCount - count, "offset");
  return {offset, offset + count};
}

void ParameterBuffers::write(BufferKind kind, int64_t offset, StoredType type,
                             const std::vector<uint8_t>& bytes) {
  ParameterArray& array = getArray(kind);
  if (array.spec().sharded) {
    const int64_t elementBytes = getElementBytes(type);
    const Range shard = shards_.localShard();
    const Range local =
        checkTrainableRange(offset, std::ssize(bytes) / elementBytes).intersect(shard);
    if (local.count() > 0) {
      const uint8_t* first = bytes.data() + (local.first - offset) * elementBytes;
      array.write(local.first - shard.first, type, std::span(first, local.count() * elementBytes));
    }
  } else {
    array.write(offset, type, bytes);
  }
  appliedAdapter_.reset();
  const bool writesComputeWeights = kind == BufferKind::weights && !model_.hasAdapter();
  if (writesComputeWeights && master_) computeWeights_.write(offset, type, bytes);
  if (writesComputeWeights || kind == BufferKind::base) isPackedStale_ = true;
  if (kind == BufferKind::reference) isReferenceStale_ = true;
}

std::vector<float> ParameterBuffers::read(BufferKind kind, int64_t offset, int64_t count) {
  ParameterArray& array = getArray(kind);
  if (array.spec().sharded) return shards_.gatherRange(array, checkTrainableRange(offset, count));
  return array.read(offset, count);
}

void ParameterBuffers::pack(ParameterBuffer buffer) {
  for (const Parameter& weight : model_.layout.linearWeights)
    backend_.pack(buffer.getWeight(weight));
}

ParameterBuffer ParameterBuffers::packComputeWeights() {
  const ParameterBuffer buffer{computeWeights_.getPointer(0), model_.dtype, packed_.data()};
  if (isPackedStale_) pack(buffer);
  isPackedStale_ = false;
  return buffer;
}

// The policy and reference adapters alternate in `computeWeights_`, so the base is stored once.
ParameterBuffer ParameterBuffers::applyAdapter(BufferKind kind) {
  const Layout& layout = model_.layout;
  const ParameterBuffer computeWeights = packComputeWeights();
  if (appliedAdapter_ == kind) return computeWeights;
  const ParameterBuffer adapter{getArray(kind).getPointer(0)};
  const auto copy = [&](const Parameter& from, Matrix to) {
    backend_.copyRows(adapter[from], nullptr, to, nullptr, from.rows);
  };

  for (const Lora& lora : layout.loras) {
    copy(lora.a, computeWeights[lora.computeA]);
    const Matrix blocks = computeWeights[lora.computeB];
    int64_t column = 0;
    for (const auto& [firstOutput, b] : lora.blocks) {
      copy(b, blocks.slice(firstOutput, b.rows).columns(column, b.cols));
      column += b.cols;
    }
    backend_.scale(blocks, model_.spec.adapter->scale);
    backend_.pack(computeWeights.getWeight(lora.computeA));
    backend_.pack(computeWeights.getWeight(lora.computeB));
  }

  const auto replaceRows = [&](const Parameter& table, const std::vector<TokenRun>& runs) {
    for (const auto& [firstToken, rows] : runs) {
      copy(rows, computeWeights[table].slice(firstToken, rows.rows));
    }
  };
  replaceRows(layout.embedding, layout.embeddingRuns);
  replaceRows(layout.lmHead.weight, layout.lmHeadRuns);
  if (!layout.lmHeadRuns.empty()) backend_.pack(computeWeights.getWeight(layout.lmHead.weight));
  appliedAdapter_ = kind;
  return computeWeights;
}

ParameterBuffer ParameterBuffers::getWeights() {
  pool_.releaseWeights();
  return model_.hasAdapter() ? applyAdapter(BufferKind::weights) : packComputeWeights();
}

ParameterBuffer ParameterBuffers::getReferenceWeights() {
  check(static_cast<bool>(reference_),
        "the reference buffer requires allocate({ reference: true })");
  if (model_.hasAdapter()) return applyAdapter(BufferKind::reference);
  ParameterBuffer buffer{reference_.getPointer(0), model_.dtype, referencePacked_.data()};
  if (reference_.spec().onHost) {
    const int64_t bytes = reference_.spec().bytes();
    if (!pool_.hasWeights()) isReferenceStale_ = true;
    buffer.data = pool_.allocateWeights(bytes + packed_.bytes());
    buffer.packed = buffer.data + bytes;
    if (isReferenceStale_) backend_.upload(buffer.data, reference_.getPointer(0), bytes);
  }
  if (isReferenceStale_) pack(buffer);
  isReferenceStale_ = false;
  return buffer;
}

ParameterBuffer ParameterBuffers::getGradients() {
  check(static_cast<bool>(gradient_), "the gradient buffer requires allocate({ optimizer: true })");
  return {gradient_.getPointer(0)};
}

double ParameterBuffers::computeGradientNorm() {
  float* gradients = getGradientData();
  shards_.finishReduce(gradients);
  const auto [first, end] = shards_.localShard();
  const double sumOfSquares =
      end > first ? backend_.computeSumOfSquares(gradients + first, end - first) : 0;
  return std::sqrt(shards_.allReduce(sumOfSquares));
}

void ParameterBuffers::clearGradients() {
  shards_.resetReduce();
  backend_.zero(getGradients().data, gradient_.spec().bytes());
}

void ParameterBuffers::updateRange(int64_t first, int64_t count, const AdamStep& step) {
  ParameterArray* const arrays[kOptimizerArrayCount] = {&getArray(BufferKind::weights), &expAvg_,
                                                        &expAvgSq_};
  const int64_t bytes = count * sizeof(float);
  const auto getPointer = [&](ParameterArray* array) {
    return array->getPointer(array->spec().sharded ? first - shards_.localShard().first : first);
  };
  float* onDevice[kOptimizerArrayCount];
  for (int64_t index = 0; index < kOptimizerArrayCount; index++) {
    onDevice[index] = reinterpret_cast<float*>(getPointer(arrays[index]));
    if (!arrays[index]->spec().onHost) continue;
    onDevice[index] = chunkBuffer_.as<float>() + index * count;
    backend_.upload(onDevice[index], getPointer(arrays[index]), bytes);
  }
  Bfloat16* rounded = nullptr;
  if (master_ && !model_.hasAdapter())
    rounded = reinterpret_cast<Bfloat16*>(computeWeights_.getPointer(first));
  const auto [weights, expAvg, expAvgSq] = onDevice;
  backend_.adamw({count, weights, rounded, getGradientData() + first, expAvg, expAvgSq}, step);
  for (int64_t index = 0; index < kOptimizerArrayCount; index++) {
    if (!arrays[index]->spec().onHost) continue;
    backend_.download(getPointer(arrays[index]), onDevice[index], bytes);
  }
}

void ParameterBuffers::update(AdamStep step) {
  check(static_cast<bool>(gradient_), "the gradient buffer requires allocate({ optimizer: true })");
  const ArrayLayout& trainable = model_.layout.trainable();
  const int64_t chunkSize = chunkBuffer_ ? kMaxChunkElements : trainable.elementCount;
  const auto updateInChunks = [&](Range range) {
    auto [first, end] = range.intersect(shards_.localShard());
    for (; first < end; first += chunkSize)
      updateRange(first, std::min(chunkSize, end - first), step);
  };
  appliedAdapter_.reset();
  if (!model_.hasAdapter()) isPackedStale_ = true;
  updateInChunks({0, trainable.matrixElementCount});
  step.decay = 0;
  updateInChunks({trainable.matrixElementCount, trainable.elementCount});
  if (!specs_.moment.sharded) return;
  clearGradients();
  shards_.allGather(model_.hasAdapter() ? master_ : computeWeights_);
}

}  // namespace cerl
