// The CPU `Backend`. Each operation is synchronous, and is defined in the file of its kernels.
#pragma once

#include "cpu/angle_cache.h"
#include "cpu/kernels/vectors.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"
#include "model/backend.h"

namespace cerl::cpu::CERL_VARIANT {

// Estimated nanoseconds on one core, for ThreadPool.
constexpr double kElementCost = 0.12;
constexpr double kExponentialCost = 0.25;
constexpr double kMultiplyCost = 0.16 / (kLanes * kPackFactor);
constexpr double kMemoryByteCost = 0.05;

template <typename T>
struct PerThread {
  T* data;
  int64_t stride;

  T* operator[](int thread) const { return data + thread * stride; }
};

struct Context {
  ThreadPool pool;
  Scratch scratch;

  template <typename T>
  PerThread<T> allocatePerThread(int64_t count) {
    const int64_t stride = roundUp(count, kCacheLine);
    return {scratch.allocate<T>(pool.threadCount() * stride), stride};
  }
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : context_{ThreadPool(threads), {}} {}

  void* allocate(int64_t bytes) override { return mapMemory(bytes); }
  void release(void* data, int64_t bytes) noexcept override { unmapMemory(data, bytes); }
  void upload(void* data, const void* host, int64_t bytes) override { memcpy(data, host, bytes); }
  void download(void* host, const void* data, int64_t bytes) override { memcpy(host, data, bytes); }
  void zero(void* data, int64_t bytes) override;

  void replay(uint64_t, const std::function<void()>& body) override { body(); }
  void clearGraphs() override {}
  int64_t getPaddedRowCount(int64_t rows) const override { return rows; }

  int64_t pageBytes(Heads heads) const override;
  void computeRopeAngles(const int32_t* positions, const float* frequencies, float scale,
                         Matrix angles) override {
    angles_.fill(positions, frequencies, scale, angles);
  }

  // linear.cc
  int64_t getPackedBytes(int64_t outputs, int64_t inputs) override;
  void pack(const Weight& weight) override;
  void linear(Matrix input, const Weight& weight, Matrix output, bool accumulate) override;
  void linearBackward(Matrix outputGradient, const Weight& weight, Matrix inputGradient,
                      bool accumulate) override;
  void linearWeightGradient(Matrix outputGradient, Matrix input, Matrix weightGradient) override;

  // rows.cc
  void copyRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows,
                int64_t count) override;
  void addRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows) override;
  void scale(Matrix values, float factor) override;
  void addBias(Matrix bias, Matrix output) override;
  void biasGradient(Matrix outputGradient, Matrix biasGradient) override;

  // norm.cc
  void norm(const Norm& norm) override;
  void normBackward(const Norm& norm, const NormGradients& gradients) override;

  // swiglu.cc
  void swiglu(Matrix input, Matrix output) override;
  void swigluBackward(Matrix input, Matrix outputGradient) override;

  // rope.cc
  void applyRope(const RopeArguments& rope) override;
  void applyRopeBackward(const RopeArguments& rope, const RopeGradients& gradients) override;
  void applyRopeAndStore(const RopeArguments& rope, KvCache cache, const int32_t* slots) override;

  // paged_attention.cc
  void pagedAttention(Heads heads, Matrix input, const int32_t* positions, KvCache cache,
                      const AttentionPlan& plan, Matrix output) override;

  // tree_attention.cc
  void treeAttention(const TreeAttention& attention) override;
  void treeAttentionBackward(const TreeAttention& attention, Matrix outputGradient,
                             Matrix inputGradient) override;

  // sample.cc
  void sample(Matrix logits, int32_t tokenizerSize, const SampleRequest* requests,
              SampleResult* results) override;

  // loss.cc
  void loss(const Loss& loss) override;

  // optimizer.cc
  double computeSumOfSquares(const float* values, int64_t count) override;
  void adamw(const AdamBuffers& buffers, const AdamStep& step) override;

 private:
  // Resets the scratch allocator. An operation that uses scratch calls this exactly once.
  Context& beginOperation() {
    context_.scratch.reset();
    return context_;
  }

  Context context_;
  AngleCache angles_;
};

}  // namespace cerl::cpu::CERL_VARIANT
