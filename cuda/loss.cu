// Fused loss. Each block reads one row of logits twice, and writes its results and gradient.
#include "cuda/cuda_backend.h"
#include "cuda/logits.cuh"

namespace cerl::cuda {
namespace {

using SharedStorage = WarpResults<float>;

// Iterates in reverse, because the end of the row is still in the L2 cache.
template <typename T>
__device__ __forceinline__ void writeSoftmaxGradient(const LogitRow& row, const RowSoftmax& softmax,
                                                     float coefficients, T* gradient, int cols) {
  const float factor = coefficients * softmax.scale / softmax.sum;
  const int step = blockDim.x * kPack;
  int first = cols - (threadIdx.x + 1) * kPack;
  Pack<> next = row.load(max(first, 0));
  for (; first >= 0; first -= step) {
    Pack<> pack = next;
    if (first >= step) next = row.load(first - step);
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = factor * fastExp(softmax.getShifted(pack[i]));
    storePack(gradient + first, pack);
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1) lossKernel(Loss loss) {
  SharedStorage& shared = getShared<SharedStorage>();
  const LogitRow row{loss.logits.row<float>(blockIdx.x), loss.tokenizerSize};
  RowSoftmax softmax{1.0f / loss.temperatures[blockIdx.x]};
  row.forEachPack([&](int, const Pack<>& logits) { softmax.add(logits); });
  softmax.mergeBlock(shared);

  const int start = loss.targetStarts[blockIdx.x];
  const int end = loss.targetStarts[blockIdx.x + 1];
  float coefficients = 0;
  for (int index = start + threadIdx.x; index < end; index += blockDim.x) {
    const Target target = loss.targets[index];
    const float logprob = softmax.getLogprob(row.logits[target.token]);
    coefficients +=
        evaluateTarget(target, loss.lossSpec, logprob, softmax.getEntropy(), loss.results[index]);
  }
  if (!loss.gradient) return;
  coefficients = reduceBlock(coefficients, Sum{}, shared);

  T* gradient = loss.gradient.row<T>(blockIdx.x);
  writeSoftmaxGradient(row, softmax, coefficients, gradient, static_cast<int>(loss.gradient.cols));
  __syncthreads();

  // Recompute each target's element, so that it is rounded only once. If several targets have the
  // same token, the first one writes it.
  for (int index = start + threadIdx.x; index < end; index += blockDim.x) {
    const int32_t token = loss.targets[index].token;
    const float logprob = loss.results[index].logprob;
    int firstIndex = index;
    float tokenSum = 0;
    for (int peer = start; peer < end; ++peer) {
      if (loss.targets[peer].token != token) continue;
      TargetResult unused;
      tokenSum += evaluateTarget(loss.targets[peer], loss.lossSpec, logprob, 0, unused);
      firstIndex = min(firstIndex, peer);
    }
    const Pack<1> value{(coefficients * expf(logprob) - tokenSum) * softmax.scale};
    if (firstIndex == index) storePack(gradient + token, value);
  }
}

}  // namespace

void CudaBackend::loss(const Loss& loss) {
  dispatchDtype(dtype_, [&]<typename T>(T) {
    launch(stream(), "loss", lossKernel<T>, makeLogitGrid(loss.logits, sizeof(SharedStorage)),
           loss);
  });
}

}  // namespace cerl::cuda
