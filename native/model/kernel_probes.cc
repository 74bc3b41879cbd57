#include "model/kernel_probes.h"

#include <ranges>

#include "model/check.h"
#include "model/probe_context.h"

namespace cerl {
namespace {

constexpr Dtype kFloat32 = Dtype::float32;
constexpr int32_t kRowCount = 19;
// More than two attention tiles, and a multiple of neither a tile nor a page.
constexpr int32_t kTokenCount = 150;
constexpr float kNormDeviation = 0.2f;
// Bounds the reference's time. The input width, which selects a kernel's loop, is the model's.
constexpr int64_t kLinearOutputCount = 272;
// One for each kernel that the row count selects.
constexpr int64_t kLinearRowCounts[] = {5, 16, 24, 64, 72};

struct Probes : ProbeContext {
  using ProbeContext::ProbeContext;

  void probeRows() {
    const Matrix source = createMatrix(dtype, kRowCount, hiddenSize);
    const Matrix target = createMatrix(kFloat32, kRowCount, hiddenSize);
    const int32_t* reversed =
        uploadList(kRowCount, [](int32_t row) { return row == 3 ? -1 : kRowCount - 1 - row; });
    const int32_t* sorted = uploadList(kRowCount, [](int32_t row) { return row / 3; });
    backend.copyRows(source, reversed, target, nullptr, kRowCount);
    record("copyRows", target);
    backend.addRows(source, reversed, target, sorted);
    record("addRows", target);
    backend.addBias(createMatrix(dtype, 1, hiddenSize), target);
    record("addBias", target);
    backend.scale(source, -0.3f);
    record("scale", source);

    // Enough rows for a reduction in two stages.
    constexpr int64_t kGradientRowCount = 300;
    const Matrix biasGradient = createMatrix(kFloat32, 1, hiddenSize);
    backend.biasGradient(createMatrix(dtype, kGradientRowCount, hiddenSize), biasGradient);
    record("biasGradient", biasGradient);
  }

  void probeLinear() {
    for (const int32_t width : {shape.hiddenSize, heads.queryWidth(), shape.intermediateSize}) {
      const Weight weight = createWeight(kLinearOutputCount, width);
      for (const int64_t rowCount : kLinearRowCounts) {
        const std::string size = std::to_string(rowCount) + " x " + std::to_string(width);
        const Matrix input = createMatrix(dtype, rowCount, width);
        for (const bool accumulate : {false, true}) {
          const Matrix output =
              createMatrix(accumulate ? kFloat32 : dtype, rowCount, kLinearOutputCount);
          backend.linear(input, weight, output, accumulate);
          record((accumulate ? "accumulated output of " : "output of ") + size, output);
        }
      }
    }
  }

  void probeLinearBackward() {
    const Matrix outputGradient = createMatrix(dtype, kTokenCount, kLinearOutputCount);
    const Matrix inputGradient = createMatrix(dtype, kTokenCount, hiddenSize);
    const Matrix weightGradient = createMatrix(kFloat32, kLinearOutputCount, hiddenSize);
    backend.linearBackward(outputGradient, createWeight(kLinearOutputCount, hiddenSize),
                           inputGradient, /*accumulate=*/false);
    record("input gradient", inputGradient);
    backend.linearWeightGradient(outputGradient, createMatrix(dtype, kTokenCount, hiddenSize),
                                 weightGradient);
    record("weight gradient", weightGradient);
  }

  Norm createNorm(int64_t rowCount = kRowCount) {
    return {.input = createMatrix(kFloat32, rowCount, hiddenSize, 3),
            .weight = createMatrix(dtype, 1, hiddenSize, kNormDeviation, 1),
            .epsilon = spec.finalNorm.epsilon,
            .output = createMatrix(dtype, rowCount, hiddenSize),
            .normalized = createMatrix(dtype, rowCount, hiddenSize),
            .scales = createMatrix(kFloat32, rowCount, 1, kNormDeviation, 1)};
  }

  void probeNorm() {
    const Norm norm = createNorm();
    backend.norm(norm);
    record("output", norm.output);
    record("normalized", norm.normalized);
    record("scales", norm.scales);
  }

  void probeNormBackward() {
    const NormGradients gradients{.output = createMatrix(dtype, kRowCount, hiddenSize),
                                  .weight = createMatrix(kFloat32, 1, hiddenSize),
                                  .residual = createMatrix(kFloat32, kRowCount, hiddenSize),
                                  .rounded = createMatrix(dtype, kRowCount, hiddenSize)};
    backend.normBackward(createNorm(), gradients);
    record("weight gradient", gradients.weight);
    record("residual gradient", gradients.residual);
    record("rounded gradient", gradients.rounded);
  }

  int32_t* uploadPositions(int32_t rowCount) {
    return uploadList(rowCount, [](int32_t row) { return row; });
  }

  RopeArguments createRope(int32_t rowCount) {
    const auto createHeadNorm = [&] {
      if (!shape.hasQkNorm) return Matrix{};
      return createMatrix(dtype, 1, heads.size, kNormDeviation, 1);
    };
    const RopeArguments rope{.heads = heads,
                             .input = createMatrix(dtype, rowCount, heads.width()),
                             .angles = createMatrix(kFloat32, rowCount, heads.size),
                             .queryNorm = createHeadNorm(),
                             .keyNorm = createHeadNorm(),
                             .epsilon = spec.finalNorm.epsilon,
                             .output = createMatrix(dtype, rowCount, heads.width())};
    backend.computeRopeAngles(uploadPositions(rowCount), upload(spec.ropeFrequencies),
                              spec.ropeScale, rope.angles);
    return rope;
  }

  void probeRope() {
    const RopeArguments rope = createRope(kRowCount);
    backend.applyRope(rope);
    record("angles", rope.angles);
    record("output", rope.output);
  }

  void probeRopeBackward() {
    const RopeArguments rope = createRope(kRowCount);
    const auto createNormGradient = [&] {
      return rope.queryNorm ? createMatrix(kFloat32, 1, heads.size) : Matrix{};
    };
    const RopeGradients gradients{createMatrix(dtype, kRowCount, heads.width()),
                                  createNormGradient(), createNormGradient()};
    backend.applyRopeBackward(rope, gradients);
    record("input gradient", gradients.heads);
    if (!rope.queryNorm) return;
    record("query norm gradient", gradients.queryNorm);
    record("key norm gradient", gradients.keyNorm);
  }

  // Causal attention in items of 1, 1/2 and 1/4 of a tile, each unsplit or split in two.
  AttentionPlan uploadAttentionPlan(const std::vector<PageRun>& runs) {
    const int32_t maxItemRows = describeDevice().attentionTile / heads.group();
    const auto runCount = static_cast<int32_t>(runs.size());
    std::vector<AttentionItem> items;
    std::vector<int32_t> mergeStarts{0};
    std::vector<int32_t> merges;
    for (int32_t index = 0, row = 0; row < kTokenCount; index++) {
      const int32_t rowCount = std::clamp(maxItemRows >> (index % 3), 1, kTokenCount - row);
      const auto partial = static_cast<int32_t>(merges.size());
      const bool isSplit = index % 2 == 0;
      if (isSplit) {
        items.push_back({row, rowCount, 0, 1, partial});
        items.push_back({row, rowCount, 1, runCount - 1, partial + rowCount});
      } else {
        items.push_back({row, rowCount, 0, runCount, kNoPartial});
      }
      for (int32_t offset = 0; offset < rowCount; offset++, row++) {
        if (isSplit) merges.insert(merges.end(), {partial + offset, partial + rowCount + offset});
        mergeStarts.push_back(static_cast<int32_t>(merges.size()));
      }
    }
    return {.itemCount = upload(std::vector{static_cast<int32_t>(items.size())}),
            .items = upload(items),
            .runs = upload(runs),
            .mergeStarts = upload(mergeStarts),
            .merges = upload(merges),
            .partialOutputs = allocate<float>(std::ssize(merges) * heads.queryWidth()),
            .partialLogSumExps = allocate<float>(std::ssize(merges) * heads.queries)};
  }

  void probePagedAttention() {
    constexpr int32_t kPageCount = (kTokenCount + kPageTokens - 1) / kPageTokens;
    std::vector<PageRun> runs;
    for (int32_t page = kPageCount - 1, position = 0; page >= 0; page--, position += kPageTokens) {
      runs.push_back({page, std::min(kPageTokens, kTokenCount - position), position});
    }
    const int32_t* slots = uploadList(kTokenCount, [&](int32_t row) {
      return runs[row / kPageTokens].page * kPageTokens + row % kPageTokens;
    });
    const int32_t* positions = uploadPositions(kTokenCount);
    const int64_t pageBytes = backend.pageBytes(heads);
    const KvCache cache{allocate<char>(kPageCount * pageBytes), pageBytes};
    const AttentionPlan plan = uploadAttentionPlan(runs);
    const RopeArguments rope = createRope(kTokenCount);
    const Matrix output = createMatrix(dtype, kTokenCount, heads.queryWidth());
    // A key's first call launches the kernels directly, and its second captures a graph.
    for (const char* name : {"output", "output of a graph replay"}) {
      backend.replay(0, [&] {
        backend.applyRopeAndStore(rope, cache, slots);
        backend.pagedAttention(heads, rope.output, positions, cache, plan, output);
      });
      record(name, output);
      backend.zero(output.data, output.bytes());
    }
  }

  // A root of 70 rows with children of 3, 66 and 6 rows, then a second root.
  TreeAttention runTreeAttention() {
    const int32_t* ends = uploadList(kTokenCount, [](int32_t row) {
      return row < 70 ? 145 : row < 73 ? 73 : row < 139 ? 139 : row < 145 ? 145 : kTokenCount;
    });
    const TreeAttention attention{heads, createMatrix(dtype, kTokenCount, heads.width()), ends,
                                  createMatrix(dtype, kTokenCount, heads.queryWidth()),
                                  createMatrix(kFloat32, kTokenCount, heads.queries)};
    backend.treeAttention(attention);
    return attention;
  }

  void probeTreeAttention() { record("output", runTreeAttention().output); }

  void probeTreeAttentionBackward() {
    const TreeAttention attention = runTreeAttention();
    const Matrix outputGradient = createMatrix(dtype, kTokenCount, attention.output.cols);
    const Matrix inputGradient = createMatrix(dtype, kTokenCount, attention.input.cols);
    backend.treeAttentionBackward(attention, outputGradient, inputGradient);
    record("input gradient", inputGradient);
  }

  void probeSwiglu() {
    const int64_t width = shape.intermediateSize;
    const Matrix input = createMatrix(dtype, kRowCount, 2 * width, 2);
    const Matrix output = createMatrix(dtype, kRowCount, width);
    backend.swiglu(input, output);
    record("output", output);
    backend.swigluBackward(input, createMatrix(dtype, kRowCount, width));
    record("input gradient", input);
  }

  // A graph of dependent kernels, as in a decode step.
  void probeProjection() {
    // Enough for the kernel of a wide weight, if the model has one.
    constexpr int64_t kMaxOutputCount = 4096;
    const int64_t outputCount = std::min<int64_t>(2 * shape.intermediateSize, kMaxOutputCount);
    const Weight weight = createWeight(outputCount, hiddenSize);
    for (const int64_t rowCount : kLinearRowCounts) {
      Norm norm = createNorm(rowCount);
      norm.normalized = norm.scales = {};
      const Matrix output = createMatrix(dtype, rowCount, outputCount);
      const Matrix activated = createMatrix(dtype, rowCount, outputCount / 2);
      for (int run = 0; run < 2; run++) {
        backend.zero(activated.data, activated.bytes());
        backend.replay(rowCount, [&] {
          backend.project({norm, weight, output, activated});
          backend.project({norm, weight, output, {}});
        });
      }
      record("output of " + std::to_string(rowCount) + " rows", output);
      record("activation of " + std::to_string(rowCount) + " rows", activated);
    }
  }

  Matrix createLogits(int64_t rowCount) {
    return createMatrix(kFloat32, rowCount, shape.getPaddedVocabSize(), 3);
  }

  void probeSample() {
    constexpr int32_t kSampleCount = 8;
    const SampleRequest* requests = uploadList(kSampleCount, [](int32_t row) {
      return SampleRequest{.seedLow = static_cast<uint32_t>(row),
                           .seedHigh = 1,
                           .offset = row,
                           .topK = row % 2 * 500,
                           .temperature = 0.25f * static_cast<float>(row),
                           .topP = row % 4 < 2 ? 1 : 0.4f};
    });
    SampleResult* results = allocate<SampleResult>(kSampleCount);
    backend.sample(createLogits(kSampleCount), shape.tokenizerSize, requests, results);
    std::vector<float> tokenBits;
    std::vector<float> logprobs;
    for (const auto [token, logprob] : downloadValues(backend, results, kSampleCount)) {
      // One value per bit, so that no tolerance accepts a different token.
      for (int bit = 0; bit < 32; bit++) tokenBits.push_back(static_cast<float>(token >> bit & 1));
      logprobs.push_back(logprob);
    }
    record("token bits", tokenBits);
    record("log-probabilities", logprobs);
  }

  void probeLoss() {
    constexpr int32_t kLossRowCount = 6;
    constexpr int32_t kTargetsPerRow = 3;
    constexpr int32_t kTargetCount = kLossRowCount * kTargetsPerRow;
    const int32_t tokenizerSize = shape.tokenizerSize;
    const float meanLogprob = -2 * std::log(static_cast<float>(tokenizerSize));
    const Matrix logits = createLogits(kLossRowCount);
    // Pairs of targets share a token.
    const auto drawTarget = [&](int32_t index) -> Target {
      const int32_t token = mixBits<uint32_t>(index / 2) % tokenizerSize;
      const TargetKind kind = index % 3 ? TargetKind::policy : TargetKind::supervised;
      const float advantage = drawValue();
      return {token, kind, 1, advantage, meanLogprob / 2 + drawValue(), meanLogprob + drawValue()};
    };
    const Loss loss{.logits = logits,
                    .tokenizerSize = tokenizerSize,
                    .temperatures = uploadList(kLossRowCount,
                                               [](int32_t row) { return row % 2 ? 1.0f : 0.8f; }),
                    .targetStarts = uploadList(kLossRowCount + 1,
                                               [](int32_t row) { return row * kTargetsPerRow; }),
                    .targets = uploadList(kTargetCount, drawTarget),
                    .lossSpec = {0.2f, 0.28f, 0.05f},
                    .results = allocate<TargetResult>(kTargetCount),
                    .gradient = createMatrix(dtype, kLossRowCount, logits.cols)};
    backend.loss(loss);
    constexpr int64_t kFieldCount = sizeof(TargetResult) / sizeof(float);
    record("target results", {loss.results, kFloat32, kTargetCount, kFieldCount, kFieldCount});
    record("logit gradient", loss.gradient);
  }

  void probeOptimizer() {
    constexpr int64_t kCount = 64 * 67;
    const Matrix weights = createMatrix(kFloat32, 1, kCount);
    const Matrix rounded = createMatrix(Dtype::bfloat16, 1, kCount);
    const Matrix gradients = createMatrix(kFloat32, 1, kCount);
    const Matrix expAvg = createMatrix(kFloat32, 1, kCount);
    const Matrix expAvgSq = createMatrix(kFloat32, 1, kCount, kNormDeviation, 1);
    const bool isBfloat16 = dtype == Dtype::bfloat16;
    const double sumOfSquares = backend.computeSumOfSquares(gradients.row<float>(0), kCount);
    record("sum of squares", {static_cast<float>(sumOfSquares)});
    backend.adamw({kCount, weights.row<float>(0), isBfloat16 ? rounded.row<Bfloat16>(0) : nullptr,
                   gradients.row<float>(0), expAvg.row<float>(0), expAvgSq.row<float>(0)},
                  {0.5f, 0.9f, 0.8f, 0.5f, 2, 1e-3f, 0.1f});
    record("weights", weights);
    record("compute weights", isBfloat16 ? rounded : weights);
    record("cleared gradients", gradients);
    record("first moment", expAvg);
    record("second moment", expAvgSq);
  }
};

constexpr std::pair<const char*, void (Probes::*)()> kProbes[] = {
    {"rows", &Probes::probeRows},
    {"linear", &Probes::probeLinear},
    {"linearBackward", &Probes::probeLinearBackward},
    {"norm", &Probes::probeNorm},
    {"normBackward", &Probes::probeNormBackward},
    {"rope", &Probes::probeRope},
    {"ropeBackward", &Probes::probeRopeBackward},
    {"pagedAttention", &Probes::probePagedAttention},
    {"treeAttention", &Probes::probeTreeAttention},
    {"treeAttentionBackward", &Probes::probeTreeAttentionBackward},
    {"swiglu", &Probes::probeSwiglu},
    {"projection", &Probes::probeProjection},
    {"sample", &Probes::probeSample},
    {"loss", &Probes::probeLoss},
    {"optimizer", &Probes::probeOptimizer},
};

}  // namespace

std::vector<std::string> listKernelProbes() {
  return kProbes | std::views::keys | std::ranges::to<std::vector<std::string>>();
}

std::vector<ProbeOutput> runKernelProbe(const Model& model, const std::string& name) {
  const auto found =
      std::ranges::find(kProbes, name, [](const auto& entry) { return entry.first; });
  check(found != std::end(kProbes), "runProbe: name must be one of probeNames");
  // A graph of an earlier probe would refer to freed memory.
  model.backend->clearGraphs();
  Probes probes(model);
  (probes.*found->second)();
  model.backend->clearGraphs();
  return std::move(probes.outputs);
}

}  // namespace cerl
