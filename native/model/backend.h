// The kernels that a device implements. The transformer calls only this interface.
//
// - Every pointer and view refers to device memory unless it is named `host`.
// - The compute dtype is BackendOptions::dtype. Accumulation is always in float32.
// - Parameter gradients are float32 and accumulate. Activation gradients are overwritten.
// - The caller validates shapes and indices, and never passes zero rows.
// - Operations execute in order, possibly asynchronously. Errors are thrown.
// - Equal call sequences produce bit-identical results: no float atomics.
// - A single thread opens, uses and destroys a back end.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "model/adamw.h"
#include "model/attention_plan.h"
#include "model/objective.h"
#include "model/sampling.h"
#include "model/views.h"

namespace cerl {

// A choice between implementations whose results are equal within rounding.
struct KernelVariant {
  std::string name;
  std::vector<int32_t> values;
  int32_t defaultValue;
  std::vector<std::string> workloads;  // The autotuner's workloads whose time it affects.
};

struct DeviceInfo {
  std::string name;
  std::string details;  // Instruction set or compute capability, and library versions.
  int64_t totalBytes;
  int64_t freeBytes;
  bool fastBfloat16;         // Whether bfloat16 is the faster compute dtype.
  int32_t attentionTile;     // The maximum of rows times grouped query heads in one item.
  int32_t attentionWorkers;  // The (item, key-value head) pairs that saturate the device.
  std::string uuid = {};     // Empty for a CPU.
  std::vector<KernelVariant> variants = {};
};

// RMS normalisation of the float32 residual stream.
struct Norm {
  Matrix input;   // [rows, width], float32
  Matrix weight;  // [1, width], compute dtype
  float epsilon;
  Matrix output;  // [rows, width], compute dtype
  // Saved for the backward pass, or absent:
  Matrix normalized;  // [rows, width], compute dtype: the output before scaling by `weight`.
  Matrix scales;      // [rows, 1], float32: 1 / rms.
};

struct NormGradients {
  Matrix output;    // [rows, width], compute dtype: the incoming gradient.
  Matrix weight;    // [1, width], or absent when it is frozen.
  Matrix residual;  // [rows, width], float32: the input's gradient is added to it.
  Matrix rounded;   // [rows, width], compute dtype: a copy of `residual`. May alias `output`.
};

// norm, linear and optionally swiglu, for a pass that saves nothing for backward. Only the last
// result must be written, so a back end may fuse them.
struct Projection {
  Norm norm;
  Weight weight;
  Matrix output;     // [rows, outputs], compute dtype
  Matrix activated;  // [rows, outputs / 2], compute dtype: swiglu(output). Or absent.
};

// Optional per-head RMS norm of queries and keys, then RoPE, which pairs element i of a head with
// element i + size / 2. Values are copied unchanged.
struct RopeArguments {
  Heads heads;
  Matrix input;      // [rows, heads.width()], compute dtype
  Matrix angles;     // [rows, heads.size], float32: cosines, then sines.
  Matrix queryNorm;  // [1, heads.size], compute dtype, or absent together with keyNorm.
  Matrix keyNorm;
  float epsilon;
  Matrix output;  // [rows, heads.width()], compute dtype. May alias `input`.
};

struct RopeGradients {
  Matrix heads;  // [rows, heads.width()], compute dtype: output gradient in, input gradient out.
  Matrix queryNorm;  // Absent, together with keyNorm, when they are frozen.
  Matrix keyNorm;
};

// Attention over a packed tree: key j is visible to query i exactly when j <= i < ends[j].
struct TreeAttention {
  Heads heads;
  Matrix input;  // [rows, heads.width()], compute dtype
  const int32_t* ends;
  Matrix output;      // [rows, heads.queryWidth()], compute dtype
  Matrix logSumExps;  // [rows, heads.queries], float32, in a back-end-specific encoding.
};

// The fused loss of a chunk of rows. Row r has the non-empty target range [targetStarts[r],
// targetStarts[r + 1]). Several targets may have the same token.
struct Loss {
  Matrix logits;          // [rows, padded vocabulary], float32. May be overwritten.
  int32_t tokenizerSize;  // Later columns have probability 0 and gradient 0.
  const float* temperatures;
  const int32_t* targetStarts;
  const Target* targets;
  LossSpec lossSpec;
  TargetResult* results;
  Matrix gradient;  // Same shape as `logits`, in the compute dtype. Absent when only scoring.
};

struct AdamBuffers {
  int64_t count;  // A multiple of 64.
  float* weights;
  Bfloat16* rounded;  // The updated weights. Null if the compute dtype is float32.
  float* gradients;   // Reset to zero.
  float* first;       // exp_avg
  float* second;      // exp_avg_sq
};

class Backend {
 public:
  virtual ~Backend() = default;

  // One valid value for each of DeviceInfo::variants. The defaults apply until this is called.
  virtual void selectVariants(const std::vector<int32_t>&) {}

  // Returns zero-filled memory aligned to 256 bytes, or throws std::bad_alloc.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* data, int64_t bytes) noexcept = 0;
  // `host` may be reused as soon as this returns.
  virtual void upload(void* data, const void* host, int64_t bytes) = 0;
  // Blocks until all preceding operations have completed.
  virtual void download(void* host, const void* data, int64_t bytes) = 0;
  virtual void zero(void* data, int64_t bytes) = 0;

  // Runs `body`, or replays the graph captured for `key`. `body` must not modify weights, and may
  // call only copyRows, norm, linear, addBias, computeRopeAngles, applyRopeAndStore,
  // pagedAttention, swiglu, project and sample.
  virtual void replay(uint64_t key, const std::function<void()>& body) = 0;
  // Must be called when memory that a captured graph refers to is reallocated.
  virtual void clearGraphs() = 0;
  // Pads the row count of a replayed batch, to limit the number of graphs. Monotonic in `rows`.
  virtual int64_t getPaddedRowCount(int64_t rows) const = 0;

  // to[toRows[i]] = from[fromRows[i]] for i < count, converting the dtype. A null index list is the
  // identity. A negative index on either side skips the row. Destination rows are distinct.
  virtual void copyRows(Matrix from, const int32_t* fromRows, Matrix to, const int32_t* toRows,
                        int64_t count) = 0;
  // to[toRows[i]] += from[fromRows[i]] for i < from.rows, in float32. `toRows` is sorted.
  virtual void addRows(Matrix from, const int32_t* fromRows, Matrix to, const int32_t* toRows) = 0;
  // Scales a compute-dtype matrix of any width in place.
  virtual void scale(Matrix values, float factor) = 0;

  // The size of Weight::packed for this shape; 0 if the back end reads Weight::values directly.
  virtual int64_t getPackedBytes(int64_t outputs, int64_t inputs) = 0;
  // Must be called after `weight.values` changes.
  virtual void pack(const Weight& weight) = 0;
  // output (+)= input * weight^T. `output` is in the compute dtype or float32, and is rounded once.
  virtual void linear(Matrix input, const Weight& weight, Matrix output, bool accumulate) = 0;
  // inputGradient (+)= outputGradient * weight. All in the compute dtype.
  virtual void linearBackward(Matrix outputGradient, const Weight& weight, Matrix inputGradient,
                              bool accumulate) = 0;
  // weightGradient += outputGradient^T * input.
  virtual void linearWeightGradient(Matrix outputGradient, Matrix input, Matrix weightGradient) = 0;
  // Adds a compute-dtype vector to every row of a compute-dtype or float32 matrix.
  virtual void addBias(Matrix bias, Matrix output) = 0;
  virtual void biasGradient(Matrix outputGradient, Matrix biasGradient) = 0;

  virtual void norm(const Norm& norm) = 0;
  // Reads `weight`, `normalized` and `scales` of `norm`.
  virtual void normBackward(const Norm& norm, const NormGradients& gradients) = 0;

  // Fills RopeArguments::angles with scale * cos and scale * sin of float(position) * frequency.
  virtual void computeRopeAngles(const int32_t* positions, const float* frequencies, float scale,
                                 Matrix angles) = 0;
  virtual void applyRope(const RopeArguments& rope) = 0;
  // Reads `input` of `rope` only when there are head norms, and never `output`.
  virtual void applyRopeBackward(const RopeArguments& rope, const RopeGradients& gradients) = 0;
  // Also writes row r's keys and values to slots[r] = page * kPageTokens + index, unless it is
  // negative. Only the queries of `output` must be written.
  virtual void applyRopeAndStore(const RopeArguments& rope, KvCache cache,
                                 const int32_t* slots) = 0;

  // The size of one layer's keys and values in one page, a multiple of 64.
  virtual int64_t pageBytes(Heads heads) const = 0;
  // `input` is RopeArguments::output; `output` is [rows, heads.queryWidth()] in the compute dtype.
  // A row with a negative position is masked: its output is unmodified or any finite values. An
  // item may contain no key visible to one of its rows, and a row may be in no item.
  virtual void pagedAttention(Heads heads, Matrix input, const int32_t* positions, KvCache cache,
                              const AttentionPlan& plan, Matrix output) = 0;
  virtual void treeAttention(const TreeAttention& attention) = 0;
  virtual void treeAttentionBackward(const TreeAttention& attention, Matrix outputGradient,
                                     Matrix inputGradient) = 0;

  // input is [rows, 2 * width]: gates, then values. output = silu(gate) * value. All in the compute
  // dtype.
  virtual void swiglu(Matrix input, Matrix output) = 0;
  // Replaces `input` with its gradient.
  virtual void swigluBackward(Matrix input, Matrix outputGradient) = 0;

  virtual void project(const Projection& projection) {
    norm(projection.norm);
    linear(projection.norm.output, projection.weight, projection.output, /*accumulate=*/false);
    if (projection.activated) swiglu(projection.output, projection.activated);
  }

  // Samples among the first `tokenizerSize` columns of float32 logits, which may be overwritten.
  virtual void sample(Matrix logits, int32_t tokenizerSize, const SampleRequest* requests,
                      SampleResult* results) = 0;
  virtual void loss(const Loss& loss) = 0;

  // Blocks until the result is available. `count` is a multiple of 64.
  virtual double computeSumOfSquares(const float* values, int64_t count) = 0;
  virtual void adamw(const AdamBuffers& buffers, const AdamStep& step) = 0;
};

struct BackendOptions {
  Dtype dtype;
  int32_t threads;
  // For the back end to reject dimensions that it has no kernel for.
  Heads heads;
  int32_t hiddenSize;
  int32_t intermediateSize;
};

// Each addon links one definition of these. Without a device, both throw the cause.
DeviceInfo describeDevice();
std::unique_ptr<Backend> openBackend(const BackendOptions& options);

}  // namespace cerl
