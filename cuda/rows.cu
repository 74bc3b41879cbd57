// Row-wise copy, accumulation, scaling and bias, and column sums.
#include "cuda/cuda_backend.h"
#include "cuda/launch.cuh"

namespace cerl::cuda {
namespace {

// A block of `sumColumnsKernel` sums kSumColumns columns, kSumRows rows per iteration.
constexpr int kSumColumns = 32;
constexpr int kSumPacks = kSumColumns / kPack;
constexpr int kSumRows = kStreamThreads / kSumPacks;
// Taller inputs are reduced in slices of this many rows first, to use more blocks.
constexpr int kSliceRows = 256;

__device__ __forceinline__ int64_t getRowIndex(const int32_t* rows, int64_t index) {
  return rows ? rows[index] : index;
}

template <typename Src, typename Dst, int Width>
__global__ void copyRowsKernel(Matrix src, const int32_t* srcRows, Matrix dst,
                               const int32_t* dstRows) {
  beginDependentKernel();
  const int64_t source = getRowIndex(srcRows, blockIdx.x);
  const int64_t target = getRowIndex(dstRows, blockIdx.x);
  if (source < 0 || target < 0) return;
  forEachColumn<Width>(src.cols, [&](int64_t column) {
    storePack(dst.row<Dst>(target) + column, loadPack<Width>(src.row<Src>(source) + column));
  });
}

// `dstRows` is sorted. The first block of each destination accumulates all of its rows.
template <typename Src>
__global__ void addRowsKernel(Matrix src, const int32_t* srcRows, Matrix dst,
                              const int32_t* dstRows) {
  const int64_t first = blockIdx.x;
  const int64_t target = getRowIndex(dstRows, first);
  if (target < 0 || (first > 0 && getRowIndex(dstRows, first - 1) == target)) return;
  forEachColumn(src.cols, [&](int64_t column) {
    Pack<> sum = loadPack(dst.row<float>(target) + column);
    for (int64_t i = first; i < src.rows && getRowIndex(dstRows, i) == target; ++i) {
      const int64_t source = getRowIndex(srcRows, i);
      if (source >= 0) sum = sum + loadPack(src.row<Src>(source) + column);
    }
    storePack(dst.row<float>(target) + column, sum);
  });
}

template <typename T>
__global__ void scaleKernel(T* values, int64_t count, float factor) {
  const int64_t index = getGlobalThread();
  if (index >= count) return;
  Pack<1> value = loadPack<1>(values + index);
  value[0] *= factor;
  storePack(values + index, value);
}

template <typename Bias, typename Output>
__global__ void addBiasKernel(Matrix bias, Matrix output) {
  beginDependentKernel();
  forEachColumn(output.cols, [&](int64_t column) {
    Output* values = output.row<Output>(blockIdx.x) + column;
    storePack(values, loadPack(values) + loadPack(bias.row<Bias>(0) + column));
  });
}

struct ColumnSums {
  alignas(16) float values[kSumRows][kSumColumns];
};

// Row blockIdx.x of `sums` receives the column sums of that slice of `input`.
template <typename T>
__global__ void sumColumnsKernel(Matrix input, int64_t sliceRows, Matrix sums, bool accumulate) {
  ColumnSums& shared = getShared<ColumnSums>();
  const int64_t firstColumn = int64_t{blockIdx.y} * kSumColumns;
  const int offset = threadIdx.x % kSumPacks * kPack;
  const int part = threadIdx.x / kSumPacks;
  const int64_t firstRow = blockIdx.x * sliceRows;
  const int64_t endRow = min(firstRow + sliceRows, input.rows);

  Pack<> sum{};
  if (firstColumn + offset < input.cols) {
#pragma unroll 4
    for (int64_t row = firstRow + part; row < endRow; row += kSumRows) {
      sum = sum + loadPack(input.row<T>(row) + firstColumn + offset);
    }
  }
  storePack(&shared.values[part][offset], sum);
  __syncthreads();

  const int64_t column = firstColumn + threadIdx.x;
  if (threadIdx.x >= kSumColumns || column >= input.cols) return;
  float total = 0;
  for (int row = 0; row < kSumRows; ++row) total += shared.values[row][threadIdx.x];
  float& result = sums.row<float>(blockIdx.x)[column];
  result = accumulate ? result + total : total;
}

void sumColumns(cudaStream_t stream, Matrix input, Matrix sums, bool accumulate) {
  const LaunchConfig grid{sums.rows, kStreamThreads, sizeof(ColumnSums),
                          divideUp(input.cols, kSumColumns)};
  dispatchDtype(input.dtype, [&]<typename T>(T) {
    launch(stream, "sumColumns", sumColumnsKernel<T>, grid, input, divideUp(input.rows, sums.rows),
           sums, accumulate);
  });
}

bool isPackAligned(Matrix matrix) {
  return matrix.cols % kPack == 0 && matrix.stride % kPack == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % sizeof(Words<4>) == 0;
}

}  // namespace

int getPtxVersion() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, scaleKernel<float>), "cudaFuncGetAttributes");
  return attributes.ptxVersion;
}

void CudaBackend::copyRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows,
                           int64_t count) {
  const bool usePacks = isPackAligned(src) && isPackAligned(dst);
  dispatchDtype(src.dtype, [&]<typename Src>(Src) {
    dispatchDtype(dst.dtype, [&]<typename Dst>(Dst) {
      launch(getDependentStream(), "copyRows",
             usePacks ? copyRowsKernel<Src, Dst, kPack> : copyRowsKernel<Src, Dst, 1>,
             makeRowGrid(count, src.cols, usePacks ? kPack : 1), src, srcRows, dst, dstRows);
    });
  });
}

void CudaBackend::addRows(Matrix src, const int32_t* srcRows, Matrix dst, const int32_t* dstRows) {
  dispatchDtype(src.dtype, [&]<typename Src>(Src) {
    launch(stream(), "addRows", addRowsKernel<Src>, makeRowGrid(src.rows, src.cols), src, srcRows,
           dst, dstRows);
  });
}

void CudaBackend::scale(Matrix values, float factor) {
  const int64_t count = values.rows * values.cols;
  dispatchDtype(values.dtype, [&]<typename T>(T) {
    launch(stream(), "scale", scaleKernel<T>, makeFlatGrid(count), values.row<T>(0), count, factor);
  });
}

void CudaBackend::addBias(Matrix bias, Matrix output) {
  dispatchDtype(bias.dtype, [&]<typename Bias>(Bias) {
    launch(getDependentStream(), "addBias",
           output.dtype == bias.dtype ? addBiasKernel<Bias, Bias> : addBiasKernel<Bias, float>,
           makeRowGrid(output.rows, output.cols), bias, output);
  });
}

void CudaBackend::biasGradient(Matrix outputGradient, Matrix biasGradient) {
  addColumnSums(outputGradient, biasGradient);
}

void CudaBackend::addColumnSums(Matrix input, Matrix sums) {
  if (input.rows > kSliceRows) {
    Matrix slices{nullptr, Dtype::float32, divideUp(input.rows, kSliceRows), input.cols,
                  input.cols};
    slices.data = reserve(columnScratch_, slices.bytes());
    sumColumns(stream(), input, slices, false);
    input = slices;
  }
  sumColumns(stream(), input, sums, true);
}

}  // namespace cerl::cuda
