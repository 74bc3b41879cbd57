// output (+)= input * weight^T for small batches, where the GEMM is bound by weight bandwidth.
//
// A block starts copying its first 64 KiB of weights before it waits for the previous kernel. Each
// thread reads only the data that it copied, as the A operand of mma.sync. A block computes the
// same columns of both output halves, which for a gated projection are the gates and their values.
#include "cuda/cuda_backend.h"
#include "cuda/exponential.cuh"
#include "cuda/reduce.cuh"

namespace cerl::cuda {
namespace {

// The warps split the input's columns.
constexpr int kWarpCount = 8;
constexpr int kThreadCount = kWarpCount * kWarpSize;
constexpr int kLanesPerRow = 4;
// Rows per mma.sync, of the input and of each half of the weight.
constexpr int kTileRows = 8;
// A lane loads one pack of each operand per step. Both permute the columns in the same way.
constexpr int kStepColumns = kLanesPerRow * kPack;
constexpr int kStageColumns = kWarpCount * kStepColumns;
constexpr int kPacksInFlight = 16;
// Larger weights, such as the LM head, use cuBLAS, because the autotuner does not time them.
constexpr int64_t kMaxOutputCount = 1 << 16;
// With this many outputs, two weight tiles per block still yield enough blocks for all SMs.
constexpr int64_t kMinWideOutputCount = 4096;
constexpr int64_t kCacheLineBytes = 128;
constexpr int kPrefetchBlockCount = 128;

struct SmallLinear {
  Matrix input;       // bfloat16, or with `normWeight` the float32 residual stream.
  Matrix normWeight;  // The RMSNorm weight for `input`. Optional.
  float epsilon;
  Matrix weight;
  Matrix output;  // Half as wide if `isGated`.
  bool accumulate;
  bool isGated;
  int64_t prefetchBytes;  // Bytes of each half of `weight` to prefetch into L2.
};

template <int InputTiles, int WeightTiles>
struct SharedStorage {
  union {
    Words<4> weights[kPacksInFlight][kThreadCount];
    // The row padding avoids bank conflicts.
    float sums[kWarpCount][InputTiles * kTileRows][2 * WeightTiles * kTileRows + 4];
  };
  float squares[kWarpCount][InputTiles * kTileRows];
};

__device__ __forceinline__ float loadElement(Matrix matrix, int row, int column) {
  return matrix.dtype == Dtype::float32 ? matrix.row<float>(row)[column]
                                        : toFloat(matrix.row<Bfloat16>(row)[column]);
}

__device__ __forceinline__ void storeElement(Matrix matrix, int row, int column, float value) {
  if (matrix.dtype == Dtype::float32) {
    matrix.row<float>(row)[column] = value;
  } else {
    matrix.row<Bfloat16>(row)[column] = toBfloat16(value);
  }
}

__device__ __forceinline__ void prefetchWeight(const SmallLinear& linear) {
  if (blockIdx.x >= kPrefetchBlockCount) return;
  const int64_t step = min(static_cast<int>(gridDim.x), kPrefetchBlockCount) * kThreadCount;
  const char* first = static_cast<const char*>(linear.weight.data);
#pragma unroll 1
  for (int64_t line = getGlobalThread(); line * kCacheLineBytes < linear.prefetchBytes;
       line += step) {
    prefetchToL2(first + line * kCacheLineBytes);
    prefetchToL2(first + line * kCacheLineBytes + linear.weight.bytes() / 2);
  }
}

// The norm's 1 / rms is applied to the sums, so that the input is read once.
__device__ __forceinline__ Words<4> loadInput(const float* input, const Bfloat16* normWeight,
                                              bool isValid, float& squares) {
  const Pack<> residual = isValid ? loadPack(input) : Pack<>{};
  const Pack<> scaled = residual * (isValid ? loadPack(normWeight) : Pack<>{});
  squares += dot(residual, residual);
  return {packBfloat16(scaled[0], scaled[1]), packBfloat16(scaled[2], scaled[3]),
          packBfloat16(scaled[4], scaled[5]), packBfloat16(scaled[6], scaled[7])};
}

__device__ __forceinline__ Words<4> loadInput(const Bfloat16* input, const Bfloat16*, bool isValid,
                                              float&) {
  return isValid ? loadWords<4>(input) : Words<4>{};
}

// Adds the warps' sums in a fixed order. A thread handles one column of both halves.
template <bool HasNorm, int InputTiles, int WeightTiles>
__device__ __forceinline__ void writeOutput(const SmallLinear& linear,
                                            const SharedStorage<InputTiles, WeightTiles>& shared) {
  constexpr int kColumnCount = WeightTiles * kTileRows;
  const int halfWidth = static_cast<int>(linear.weight.rows / 2);
  const int offset = threadIdx.x % kColumnCount;
  const int column = blockIdx.x * kColumnCount + offset;
#pragma unroll 1
  for (int row = threadIdx.x / kColumnCount; row < linear.output.rows;
       row += kThreadCount / kColumnCount) {
    float low = linear.accumulate ? loadElement(linear.output, row, column) : 0;
    float high = linear.accumulate ? loadElement(linear.output, row, halfWidth + column) : 0;
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < kWarpCount; ++warp) {
      low += shared.sums[warp][row][offset];
      high += shared.sums[warp][row][kColumnCount + offset];
      if constexpr (HasNorm) squares += shared.squares[warp][row];
    }
    if constexpr (HasNorm) {
      const float scale = rsqrtf(squares / static_cast<float>(linear.input.cols) + linear.epsilon);
      low *= scale;
      high *= scale;
    }
    if (linear.isGated) {
      storeElement(linear.output, row, column, low * computeSigmoid(low) * high);
    } else {
      storeElement(linear.output, row, column, low);
      storeElement(linear.output, row, halfWidth + column, high);
    }
  }
}

template <bool HasNorm, int InputTiles, int WeightTiles>
__global__ void __launch_bounds__(kThreadCount, 2) smallLinearKernel(SmallLinear linear) {
  constexpr int kStageCount = kPacksInFlight / (2 * WeightTiles);
  // More input loads in flight would spill registers.
  [[maybe_unused]] constexpr int kUnrolledStageCount = (HasNorm ? 4 : 8) / InputTiles;
  auto& shared = getShared<SharedStorage<InputTiles, WeightTiles>>();
  launchDependents();
  const int width = static_cast<int>(linear.input.cols);
  const int lastRow = static_cast<int>(linear.input.rows) - 1;
  const int tileRow = getLane() / kLanesPerRow;
  const int firstColumn = getWarp() * kStepColumns + getLane() % kLanesPerRow * kPack;
  const int halfStride = static_cast<int>(linear.weight.rows / 2) * width;
  const Bfloat16* weightRow =
      linear.weight.row<Bfloat16>(blockIdx.x * WeightTiles * kTileRows + tileRow);

  // Columns from `width` on are zero-filled. Each stage is at a constant offset from `start`.
  const auto getSlot = [&](int stage, int index) {
    return &shared.weights[stage * 2 * WeightTiles + index][threadIdx.x];
  };
  const auto copyWeights = [&](int start) {
#pragma unroll
    for (int stage = 0; stage < kStageCount; ++stage) {
#pragma unroll
      for (int index = 0; index < 2 * WeightTiles; ++index) {
        const Bfloat16* row =
            weightRow + (index / 2 * kTileRows * width + index % 2 * halfStride + start);
        copyConstantAsync(getSlot(stage, index), row + stage * kStageColumns,
                          stage * kStageColumns < width - start);
      }
    }
  };
  copyWeights(firstColumn);
  prefetchWeight(linear);
  waitForPreviousKernel();

  using Input = std::conditional_t<HasNorm, float, Bfloat16>;
  float sums[InputTiles][WeightTiles][4] = {};
  float squares[InputTiles] = {};
#pragma unroll 1
  for (int start = firstColumn; start - firstColumn < width; start += kStageCount * kStageColumns) {
    if (start > firstColumn) copyWeights(start);
    waitForCopies();
#pragma unroll kUnrolledStageCount
    for (int stage = 0; stage < kStageCount; ++stage) {
      const int offset = stage * kStageColumns;
      Words<4> weights[2 * WeightTiles];
#pragma unroll
      for (int index = 0; index < 2 * WeightTiles; ++index)
        weights[index] = loadWords<4>(getSlot(stage, index));
#pragma unroll
      for (int tile = 0; tile < InputTiles; ++tile) {
        const Input* row = linear.input.row<Input>(min(tile * kTileRows + tileRow, lastRow));
        const Bfloat16* normWeight =
            HasNorm ? linear.normWeight.row<Bfloat16>(0) + start + offset : nullptr;
        const Words<4> input =
            loadInput(row + start + offset, normWeight, offset < width - start, squares[tile]);
#pragma unroll
        for (int weightTile = 0; weightTile < WeightTiles; ++weightTile) {
          const Words<4>& low = weights[2 * weightTile];
          const Words<4>& high = weights[2 * weightTile + 1];
          multiplyAdd(sums[tile][weightTile],
                      {low.data[0], high.data[0], low.data[1], high.data[1]},
                      {input.data[0], input.data[1]});
          multiplyAdd(sums[tile][weightTile],
                      {low.data[2], high.data[2], low.data[3], high.data[3]},
                      {input.data[2], input.data[3]});
        }
      }
    }
  }

  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < InputTiles; ++tile) {
#pragma unroll
    for (int index = 0; index < 4 * WeightTiles; ++index) {
      const int weightTile = index / 4;
      const int element = index % 4;
      const int row = tile * kTileRows + getLane() % kLanesPerRow * 2 + element % 2;
      const int offset = (element / 2 * WeightTiles + weightTile) * kTileRows + tileRow;
      shared.sums[getWarp()][row][offset] = sums[tile][weightTile][element];
    }
    if constexpr (HasNorm) {
      const float total = reduceLanes(squares[tile], Sum{}, kLanesPerRow);
      if (getLane() % kLanesPerRow == 0)
        shared.squares[getWarp()][tile * kTileRows + tileRow] = total;
    }
  }
  __syncthreads();
  writeOutput<HasNorm>(linear, shared);
}

template <bool HasNorm, int InputTiles>
void launchSmallLinear(LaunchStream stream, const SmallLinear& linear) {
  constexpr int kMaxInputTiles = (HasNorm ? kMaxFusedNormRows : kMaxSmallBatchRows) / kTileRows;
  if constexpr (InputTiles < kMaxInputTiles) {
    if (linear.input.rows > InputTiles * kTileRows) {
      return launchSmallLinear<HasNorm, 2 * InputTiles>(stream, linear);
    }
  }
  const auto launchTiles = [&]<int WeightTiles>() {
    const LaunchConfig grid{linear.weight.rows / (2 * WeightTiles * kTileRows), kThreadCount,
                            sizeof(SharedStorage<InputTiles, WeightTiles>)};
    launch(stream, "smallLinear", smallLinearKernel<HasNorm, InputTiles, WeightTiles>, grid,
           linear);
  };
  // Two weight tiles halve the reads of the input.
  if constexpr (HasNorm || InputTiles > 1) {
    if (linear.weight.rows >= kMinWideOutputCount && linear.weight.rows % (4 * kTileRows) == 0) {
      return launchTiles.template operator()<2>();
    }
  }
  launchTiles.template operator()<1>();
}

int64_t computePrefetchBytes(const Variants& variants, Matrix weight) {
  return std::min(int64_t{variants.prefetchMebibytes} << 20, weight.bytes()) / 2;
}

}  // namespace

bool CudaBackend::isSmallLinear(int64_t rowCount, Matrix weight) const {
  return dtype_ == Dtype::bfloat16 && rowCount <= variants_.smallBatchRows &&
         weight.rows <= kMaxOutputCount && weight.rows % (2 * kTileRows) == 0 &&
         weight.cols % kPack == 0 && weight.rows * weight.cols <= INT32_MAX;
}

void CudaBackend::runSmallLinear(Matrix input, Matrix weight, Matrix output, bool accumulate) {
  launchSmallLinear<false, 1>(
      getDependentStream(),
      {input, {}, 0, weight, output, accumulate, false, computePrefetchBytes(variants_, weight)});
}

void CudaBackend::project(const Projection& projection) {
  const Norm& inputNorm = projection.norm;
  const Matrix weight = projection.weight.values;
  if (!isSmallLinear(inputNorm.input.rows, weight)) return Backend::project(projection);
  const bool isGated = static_cast<bool>(projection.activated);
  const Matrix output = isGated ? projection.activated : projection.output;
  const int64_t prefetchBytes = computePrefetchBytes(variants_, weight);
  SmallLinear linear{inputNorm.input, inputNorm.weight, inputNorm.epsilon, weight, output,
                     false,           isGated,          prefetchBytes};
  if (inputNorm.input.rows <= variants_.fusedNormRows) {
    return launchSmallLinear<true, 1>(getDependentStream(), linear);
  }
  norm(inputNorm);
  linear.input = inputNorm.output;
  launchSmallLinear<false, 1>(getDependentStream(), linear);
}

}  // namespace cerl::cuda
