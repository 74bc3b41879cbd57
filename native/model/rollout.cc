#include "model/rollout.h"

#include <limits>

#include "model/check.h"

namespace cerl {
namespace {

constexpr int64_t kMaxPosition = 1 << 24;  // Larger positions are not exact in float32.
constexpr int64_t kRequestWords = sizeof(SampleRequest) / sizeof(int32_t);

struct Workspace {
  ResidualStream stream;
  LayerActivations layer;
  Matrix hidden;
  Matrix logits;
};

Workspace allocateWorkspace(const Model& model, Arena& arena, int64_t rowCount,
                            int64_t sampleCount) {
  return {allocateResidualStream(model, arena, rowCount),
          allocateLayerActivations(model, arena, rowCount, /*saveForBackward=*/false),
          arena.allocate(model.dtype, sampleCount, model.shape.hiddenSize),
          arena.allocate(Dtype::float32, sampleCount, model.shape.getPaddedVocabSize())};
}

int64_t padRowCount(const Backend& backend, int64_t rowCount) {
  return rowCount == 0 ? 0 : backend.getPaddedRowCount(rowCount);
}

// The per-step inputs, contiguous so that they take one upload.
struct StepInputs {
  static int64_t getWordCount(int64_t rowCount, int64_t sampleCount) {
    return 4 * rowCount + (1 + kRequestWords) * sampleCount;
  }

  int64_t rowCount;
  int64_t sampleCount;
  int32_t* tokens;
  int32_t* positions = tokens + rowCount;
  int32_t* slots = positions + rowCount;
  int32_t* hiddenPages = slots + rowCount;
  int32_t* samplePages = hiddenPages + rowCount;
  int32_t* requests = samplePages + sampleCount;
};

int32_t getPageIndex(int32_t slot) {
  return slot < 0 ? kMasked : slot / kPageTokens;
}

std::vector<int32_t> encodeStep(const RolloutBatch& batch, const int32_t* slots, int64_t paddedRows,
                                int64_t paddedSamples) {
  std::vector<int32_t> words(StepInputs::getWordCount(paddedRows, paddedSamples));
  const StepInputs inputs{paddedRows, paddedSamples, words.data()};
  std::fill(inputs.positions, inputs.samplePages, kMasked);
  const int64_t rowCount = std::ssize(batch.tokens);
  for (int64_t row = 0; row < rowCount; row++) {
    if (batch.positions[row] == kMasked) continue;
    inputs.tokens[row] = batch.tokens[row];
    inputs.positions[row] = batch.positions[row];
    inputs.slots[row] = slots[row];
    const bool isLastInPage =
        row + 1 == rowCount || getPageIndex(slots[row + 1]) != getPageIndex(slots[row]);
    if (isLastInPage) inputs.hiddenPages[row] = getPageIndex(slots[row]);
  }
  if (!batch.samples.empty()) {
    // Masked and padding samples read page 0, so that their logits are finite.
    std::ranges::replace_copy(batch.samplePages, inputs.samplePages, kMasked, 0);
    memcpy(inputs.requests, batch.samples.data(), batch.samples.size() * sizeof(SampleRequest));
  }
  return words;
}

// Sets the sampled tokens as the next step's input. Returns the number of masked rows.
int64_t advanceBatch(RolloutBatch& batch, const SampleResult* sampled, const int32_t* nextSlots) {
  int64_t maskedCount = 0;
  for (int64_t row = 0; row < std::ssize(batch.tokens); row++) {
    const int32_t token = sampled[row].token;
    const bool isMasked =
        token == kMasked || nextSlots[row] < 0 || std::ranges::contains(batch.stopTokenIds, token);
    maskedCount += isMasked;
    batch.tokens[row] = token;
    batch.positions[row] = isMasked ? kMasked : batch.positions[row] + 1;
    batch.samplePages[row] = isMasked ? kMasked : getPageIndex(nextSlots[row]);
    batch.samples[row].offset++;
  }
  return maskedCount;
}

}  // namespace

int64_t Rollout::getWorkspaceBytes(const Model& model, RolloutLimits limits) {
  const Backend& backend = *model.backend;
  Arena counter;
  allocateWorkspace(model, counter, padRowCount(backend, limits.maxRowCount),
                    padRowCount(backend, limits.maxSampleCount));
  return counter.usedBytes();
}

void Rollout::validateBatch(const RolloutBatch& batch) const {
  const int64_t rowCount = std::ssize(batch.tokens);
  const int64_t sampleCount = std::ssize(batch.samples);
  const int64_t partialCount = std::ssize(batch.merges);
  const int64_t lastPage = pool_.pageCount() - 1;
  checkRange(rowCount, 0, limits_.maxRowCount, "tokens.length");
  checkRange(sampleCount, 0, limits_.maxSampleCount, "samples.length");
  checkRange(batch.steps, 1, std::numeric_limits<int16_t>::max(), "steps");
  check(batch.steps == 1 || rowCount == sampleCount,
        "samples.length must equal tokens.length if steps > 1");
  checkLength(batch.positions, rowCount, "positions");
  checkLength(batch.slots, rowCount * batch.steps, "slots");
  checkLength(batch.samplePages, sampleCount, "samplePages");
  checkEach(batch.tokens, 0, model_.shape.vocabSize - 1, "tokens[i]");
  checkEach(batch.positions, 0, kMaxPosition, "positions[i]");
  checkEach(batch.slots, kMasked, pool_.pageCount() * kPageTokens - 1, "slots[i]");
  checkEach(batch.samplePages, 0, lastPage, "samplePages[i]");
  checkEach(batch.merges, 0, partialCount - 1, "merges[i]");
  checkStarts(batch.mergeStarts, rowCount, partialCount, 0, "mergeStarts");
  for (const PageRun& run : batch.runs) {
    checkRange(run.page, 0, lastPage, "runs[i].page");
    checkRange(run.length, 1, kPageTokens, "runs[i].length");
    checkRange(run.position, 0, kMaxPosition, "runs[i].position");
  }
  for (const AttentionItem& item : batch.items) {
    checkRange(item.rowCount, 1, maxItemRows_, "items[i].rowCount");
    checkRange(item.firstRow, 0, rowCount - item.rowCount, "items[i].firstRow");
    checkRange(item.runCount, 1, std::ssize(batch.runs), "items[i].runCount");
    checkRange(item.firstRun, 0, std::ssize(batch.runs) - item.runCount, "items[i].firstRun");
    if (item.firstPartial == kNoPartial) continue;
    checkRange(item.firstPartial, 0, partialCount - item.rowCount, "items[i].firstPartial");
  }
  for (const SampleRequest& sample : batch.samples) {
    checkRange(sample.offset, 0, kMaxPosition, "samples[i].offset");
    check(sample.temperature >= 0 && std::isfinite(sample.temperature),
          "samples[i].temperature must be finite and >= 0");
    check(sample.topK >= 0, "samples[i].topK must be >= 0");
    check(sample.topP > 0 && sample.topP <= 1, "samples[i].topP must be in (0, 1]");
  }
}

AttentionPlan Rollout::uploadPlan(RolloutBatch& batch) {
  const Heads heads = model_.shape.heads;
  const int64_t partialCount = std::ssize(batch.merges);
  batch.mergeStarts.resize(padRowCount(backend_, std::ssize(batch.tokens)) + 1, partialCount);
  return {.itemCount = itemCount_.assign({static_cast<int32_t>(batch.items.size())}),
          .items = items_.assign(batch.items),
          .runs = runs_.assign(batch.runs),
          .mergeStarts = mergeStarts_.assign(batch.mergeStarts),
          .merges = merges_.assign(batch.merges),
          .partialOutputs = partialOutputs_.reserve(partialCount * heads.queryWidth()),
          .partialLogSumExps = partialLogSumExps_.reserve(partialCount * heads.queries)};
}

void Rollout::runStep(ParameterBuffer weights, const RolloutBatch& batch, const int32_t* slots,
                      const AttentionPlan& plan) {
  const int64_t rowCount = padRowCount(backend_, std::ssize(batch.tokens));
  const int64_t sampleCount = padRowCount(backend_, std::ssize(batch.samples));
  const StepInputs inputs{rowCount, sampleCount,
                          inputs_.assign(encodeStep(batch, slots, rowCount, sampleCount))};
  SampleResult* results = results_.reserve(sampleCount);

  backend_.replay(rowCount << 32 | sampleCount, [&] {
    Arena arena(workspace_.data());
    const Workspace workspace = allocateWorkspace(model_, arena, rowCount, sampleCount);
    const Transformer transformer(model_, weights, workspace.stream);
    if (rowCount > 0) {
      transformer.embed(inputs.tokens, inputs.positions);
      for (int32_t layer = 0; layer < model_.shape.layerCount; layer++) {
        transformer.forwardLayer(layer, workspace.layer, [&](const RopeArguments& rope) {
          backend_.applyRopeAndStore(rope, pool_.getKvCache(layer), inputs.slots);
          backend_.pagedAttention(rope.heads, rope.output, inputs.positions,
                                  pool_.getKvCache(layer), plan, workspace.layer.attentionOutput);
        });
      }
      const NormActivations& hidden = workspace.layer.inputNorm;
      transformer.applyFinalNorm(hidden);
      backend_.copyRows(hidden.output, nullptr, pool_.getHiddenStates(), inputs.hiddenPages,
                        rowCount);
    }
    if (sampleCount > 0) {
      backend_.copyRows(pool_.getHiddenStates(), inputs.samplePages, workspace.hidden, nullptr,
                        sampleCount);
      transformer.computeLogits(workspace.hidden, workspace.logits);
      backend_.sample(workspace.logits, model_.shape.tokenizerSize,
                      reinterpret_cast<const SampleRequest*>(inputs.requests), results);
    }
  });
}

std::vector<SampleResult> Rollout::run(ParameterBuffer weights, RolloutBatch batch,
                                       const std::atomic<bool>& interrupted) {
  validateBatch(batch);
  pool_.resetPages();
  const AttentionPlan plan = uploadPlan(batch);
  const int64_t rowCount = std::ssize(batch.tokens);
  const int64_t sampleCount = std::ssize(batch.samples);
  std::vector<SampleResult> results;
  for (int32_t index = 0;; index++) {
    const int32_t* slots = batch.slots.data() + index * rowCount;
    runStep(weights, batch, slots, plan);
    if (sampleCount == 0) return results;

    results.resize(results.size() + sampleCount);
    SampleResult* sampled = results.data() + index * sampleCount;
    backend_.download(sampled, results_.data(), sampleCount * sizeof(SampleResult));
    for (int64_t sample = 0; sample < sampleCount; sample++) {
      if (batch.samplePages[sample] == kMasked) sampled[sample] = {kMasked, 0.0f};
    }
    if (index + 1 == batch.steps || interrupted) return results;
    if (advanceBatch(batch, sampled, slots + rowCount) >= batch.maxMasked) return results;
  }
}

}  // namespace cerl
