// Prefill, decode and sampling over the paged cache.
#pragma once

#include <atomic>

#include "model/pool.h"

namespace cerl {

// Runs the forward pass over the rows, then draws each sample from its page's hidden state.
//
// With `steps` > 1, sample i continues row i: each step's sampled tokens are the next step's input,
// under the same attention plan. A row is masked after it samples one of `stopTokenIds` or when its
// slot is negative.
struct RolloutBatch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;  // [steps, rows]. The rows of one page are adjacent.
  std::vector<AttentionItem> items;
  std::vector<PageRun> runs;
  std::vector<int32_t> mergeStarts;
  std::vector<int32_t> merges;
  std::vector<int32_t> samplePages;
  std::vector<SampleRequest> samples;
  std::vector<int32_t> stopTokenIds;
  int32_t steps;
  int32_t maxMasked;  // The batch ends early once this many rows are masked.
};

constexpr int32_t kMasked = -1;

struct RolloutLimits {
  int64_t maxRowCount;
  int64_t maxSampleCount;
};

class Rollout {
 public:
  Rollout(const Model& model, Pool& pool, RolloutLimits limits)
      : model_(model), pool_(pool), limits_(limits) {}

  static int64_t getWorkspaceBytes(const Model& model, RolloutLimits limits);

  // Returns [executed steps, samples]. A masked row's token is kMasked. If another thread sets
  // `interrupted`, it returns after the current step.
  std::vector<SampleResult> run(ParameterBuffer weights, RolloutBatch batch,
                                const std::atomic<bool>& interrupted);

 private:
  void validateBatch(const RolloutBatch& batch) const;
  AttentionPlan uploadPlan(RolloutBatch& batch);
  void runStep(ParameterBuffer weights, const RolloutBatch& batch, const int32_t* slots,
               const AttentionPlan& plan);

  const Model& model_;
  Backend& backend_ = *model_.backend;
  Pool& pool_;
  const RolloutLimits limits_;
  const int32_t maxItemRows_ =
      std::max(1, describeDevice().attentionTile / model_.shape.heads.group());
  Buffer workspace_{backend_, getWorkspaceBytes(model_, limits_)};
  DeviceList<int32_t> inputs_{backend_};
  DeviceList<SampleResult> results_{backend_};
  DeviceList<int32_t> itemCount_{backend_};
  DeviceList<AttentionItem> items_{backend_};
  DeviceList<PageRun> runs_{backend_};
  DeviceList<int32_t> mergeStarts_{backend_};
  DeviceList<int32_t> merges_{backend_};
  DeviceList<float> partialOutputs_{backend_};
  DeviceList<float> partialLogSumExps_{backend_};
};

}  // namespace cerl
