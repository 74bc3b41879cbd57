// Gradient norm and AdamW update. The compiler auto-vectorizes these loops.
#include <numeric>

#include "cpu/kernels/backend.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

constexpr int64_t kParametersPerTask = 8192;
// Every `count` is a multiple of this value.
constexpr int64_t kParameterMultiple = 64;

// Calls body(task, first, end).
template <typename Body>
void forEachChunk(ThreadPool& pool, int64_t count, double elementCost, const Body& body) {
  pool.runTasks(divideUp(count, kParametersPerTask), count * elementCost, [&](int64_t task, int) {
    const int64_t first = task * kParametersPerTask;
    body(task, first, std::min(count, first + kParametersPerTask));
  });
}

void updateChunk(const AdamStep step, int64_t count, float* __restrict weights,
                 float* __restrict gradients, float* __restrict expAvg,
                 float* __restrict expAvgSq) {
  for (int64_t index = 0; index < count; ++index) {
    applyAdamUpdate(step, gradients[index], weights[index], expAvg[index], expAvgSq[index]);
    gradients[index] = 0;
  }
}

}  // namespace

double CpuBackend::computeSumOfSquares(const float* values, int64_t count) {
  const int64_t taskCount = divideUp(count, kParametersPerTask);
  double* partials = beginOperation().scratch.allocate<double>(taskCount);
  forEachChunk(context_.pool, count, kElementCost, [&](int64_t task, int64_t first, int64_t end) {
    double sums[kParameterMultiple] = {};
    for (; first < end; first += kParameterMultiple) {
      for (int64_t lane = 0; lane < kParameterMultiple; ++lane) {
        const double value = values[first + lane];
        sums[lane] += value * value;
      }
    }
    partials[task] = std::accumulate(sums, sums + kParameterMultiple, 0.0);
  });
  return std::accumulate(partials, partials + taskCount, 0.0);
}

void CpuBackend::adamw(const AdamBuffers& buffers, const AdamStep& step) {
  const double cost = 2 * kExponentialCost;
  forEachChunk(context_.pool, buffers.count, cost, [&](int64_t, int64_t first, int64_t end) {
    float* weights = buffers.weights + first;
    updateChunk(step, end - first, weights, buffers.gradients + first, buffers.first + first,
                buffers.second + first);
    if (!buffers.rounded) return;
    Bfloat16* rounded = buffers.rounded + first;
    for (int64_t index = 0; index < end - first; index += kLanes) {
      store(load(weights + index), rounded + index);
    }
  });
}

}  // namespace cerl::cpu::CERL_VARIANT
