// Gradient norm and AdamW.
#include "cuda/cuda_backend.h"
#include "cuda/reduce.cuh"

namespace cerl::cuda {
namespace {

// 16 bytes of float32 per thread, so that a warp's accesses are coalesced.
constexpr int kWidth = 4;

using SharedStorage = WarpResults<double>;

__global__ void sumSquaresKernel(const float* values, int64_t count, double* blockSums) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x * kPack;
  double sum = 0;
#pragma unroll 2
  for (int64_t first = getGlobalThread() * kPack; first < count; first += step) {
    const Pack<> pack = loadPack(values + first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += static_cast<double>(pack[i]) * pack[i];
  }
  sum = reduceBlock(sum, Sum{}, getShared<SharedStorage>());
  if (threadIdx.x == 0) blockSums[blockIdx.x] = sum;
}

// Launched with one warp. Writes the total to sums[0].
__global__ void sumPartialsKernel(double* sums, int count) {
  double sum = 0;
  for (int i = getLane(); i < count; i += kWarpSize) sum += sums[i];
  sum = reduceLanes(sum, Sum{});
  if (getLane() == 0) sums[0] = sum;
}

__global__ void adamwKernel(AdamBuffers buffers, AdamStep step) {
  const int64_t index = getGlobalThread() * kWidth;
  if (index >= buffers.count) return;
  const Pack<kWidth> gradients = loadPack<kWidth>(buffers.gradients + index);
  Pack<kWidth> weights = loadPack<kWidth>(buffers.weights + index);
  Pack<kWidth> expAvg = loadPack<kWidth>(buffers.first + index);
  Pack<kWidth> expAvgSq = loadPack<kWidth>(buffers.second + index);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    applyAdamUpdate(step, gradients[i], weights[i], expAvg[i], expAvgSq[i]);
  storePack(buffers.gradients + index, Pack<kWidth>{});
  storePack(buffers.weights + index, weights);
  storePack(buffers.first + index, expAvg);
  storePack(buffers.second + index, expAvgSq);
  if (buffers.rounded) storePack(buffers.rounded + index, weights);
}

}  // namespace

double CudaBackend::computeSumOfSquares(const float* values, int64_t count) {
  auto* sums = static_cast<double*>(reserve(scratch_, residentBlocks_ * sizeof(double)));
  launch(stream(), "computeSumOfSquares", sumSquaresKernel,
         {residentBlocks_, kStreamThreads, sizeof(SharedStorage)}, values, count, sums);
  launch(stream(), "computeSumOfSquares", sumPartialsKernel, {1, kWarpSize}, sums, residentBlocks_);
  double total = 0;
  download(&total, sums, sizeof total);
  return total;
}

void CudaBackend::adamw(const AdamBuffers& buffers, const AdamStep& step) {
  launch(stream(), "adamw", adamwKernel, makeFlatGrid(buffers.count / kWidth), buffers, step);
}

}  // namespace cerl::cuda
