// The CUDA `Backend`. Each operation is defined in the file of its kernels. All use one stream.
#pragma once

#include <unordered_map>

#include "cuda/device.h"
#include "cuda/staging.h"
#include "cuda/variants.h"
#include "model/backend.h"

namespace cerl::cuda {

constexpr int kMaxHeadDim = 128;
// The norm kernel holds a row in the registers of one block.
constexpr int kMaxHiddenSize = 8192;
// Queries per attention block, and keys per pipeline stage.
constexpr int kAttentionTile = 64;

// Returns the number of paged attention blocks that can be resident on `device`.
int countAttentionBlocks(const cudaDeviceProp& device, Variants variants);

class CudaBackend final : public Backend {
 public:
  CudaBackend(const cudaDeviceProp& device, Dtype dtype);
  ~CudaBackend() override;

  cudaStream_t stream() const { return stream_.get(); }

  // cuda_backend.cc
  void selectVariants(const std::vector<int32_t>& values) override;
  void* allocate(int64_t bytes) override;
  void release(void* data, int64_t bytes) noexcept override;
  void upload(void* data, const void* host, int64_t bytes) override;
  void download(void* host, const void* data, int64_t bytes) override;
  void zero(void* data, int64_t bytes) override;
  void replay(uint64_t key, const std::function<void()>& body) override;
  void clearGraphs() override;
  int64_t getPaddedRowCount(int64_t rowCount) const override;

  // rows.cu
  void copyRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows,
                int64_t count) override;
  void addRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows) override;
  void scale(Matrix values, float factor) override;
  void addBias(Matrix bias, Matrix output) override;
  void biasGradient(Matrix outputGradient, Matrix biasGradient) override;

  // linear.cc
  int64_t getPackedBytes(int64_t, int64_t) override { return 0; }
  void pack(const Weight&) override {}
  void linear(Matrix input, const Weight& weight, Matrix output, bool accumulate) override;
  void linearBackward(Matrix outputGradient, const Weight& weight, Matrix inputGradient,
                      bool accumulate) override;
  void linearWeightGradient(Matrix outputGradient, Matrix input, Matrix weightGradient) override;

  // small_linear.cu
  void project(const Projection& projection) override;

  // norm.cu
  void norm(const Norm& norm) override;
  void normBackward(const Norm& norm, const NormGradients& gradients) override;

  // rope.cu
  void computeRopeAngles(const int32_t* positions, const float* frequencies, float scale,
                         Matrix angles) override;
  void applyRope(const RopeArguments& rope) override;
  void applyRopeBackward(const RopeArguments& rope, const RopeGradients& gradients) override;
  void applyRopeAndStore(const RopeArguments& rope, KvCache cache, const int32_t* slots) override;

  // paged_attention.cu, tree_attention.cu, tree_attention_backward.cu
  int64_t pageBytes(Heads heads) const override;
  void pagedAttention(Heads heads, Matrix input, const int32_t* positions, KvCache cache,
                      const AttentionPlan& plan, Matrix output) override;
  void treeAttention(const TreeAttention& attention) override;
  void treeAttentionBackward(const TreeAttention& attention, Matrix outputGradient,
                             Matrix inputGradient) override;

  // swiglu.cu
  void swiglu(Matrix input, Matrix output) override;
  void swigluBackward(Matrix input, Matrix outputGradient) override;

  // sampler.cu, loss.cu
  void sample(Matrix logits, int32_t tokenizerSize, const SampleRequest* requests,
              SampleResult* results) override;
  void loss(const Loss& loss) override;

  // optimizer.cu
  double computeSumOfSquares(const float* values, int64_t count) override;
  void adamw(const AdamBuffers& buffers, const AdamStep& step) override;

 private:
  using Graph = UniqueHandle<cudaGraphExec_t, cudaGraphExecDestroy>;

  // Temporary memory of one operation. It may be reallocated, so graphs must not reference it.
  struct Scratch {
    DeviceMemory memory;
    int64_t bytes = 0;
  };

  // Dependent launch is limited to graphs, whose kernels never modify the weights.
  LaunchStream getDependentStream() const {
    return {stream(), isCapturing_ && variants_.dependentLaunch};
  }
  bool isSmallLinear(int64_t rowCount, Matrix weight) const;
  void runSmallLinear(Matrix input, Matrix weight, Matrix output, bool accumulate);
  void* reserve(Scratch& scratch, int64_t bytes);
  Graph captureGraph(const std::function<void()>& body);
  // sums[column] += the sum of input[row][column] over all rows.
  void addColumnSums(Matrix input, Matrix sums);

  Dtype dtype_;
  cudaDeviceProp device_;
  Variants variants_;
  bool isCapturing_ = false;
  int residentBlocks_;  // Block count at which a memory-bound kernel saturates the GPU.
  int attentionBlocks_;
  UniqueHandle<cudaStream_t, cudaStreamDestroy> stream_;
  PinnedStaging staging_;
  DeviceMemory blasWorkspace_;
  UniqueHandle<cublasHandle_t, cublasDestroy> blas_;
  DeviceMemory workCounter_;  // Paged attention's work queue index. Zero between operations.
  Scratch scratch_;
  Scratch columnScratch_;  // For `addColumnSums`, whose input may be `scratch_`.
  std::unordered_map<uint64_t, Graph> graphs_;  // Null until the second call with a key.
};

}  // namespace cerl::cuda
