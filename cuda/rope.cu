// Fused per-head RMSNorm, RoPE and KV cache write. A thread holds one pack of each half of a head,
// so a head occupies headDim / 16 adjacent lanes.
#include "cuda/attention_layout.cuh"
#include "cuda/cuda_backend.h"
#include "cuda/reduce.cuh"

namespace cerl::cuda {
namespace {

struct Halves {
  Pack<> low;
  Pack<> high;
};

CERL_HOST_DEVICE int getHeadLanes(int size) {
  return size / (2 * kPack);
}

template <typename T>
__device__ __forceinline__ Halves loadHalves(const T* src, int size) {
  return {loadPack(src), loadPack(src + size / 2)};
}

template <typename T>
__device__ __forceinline__ void storeHalves(T* dst, int size, const Halves& halves) {
  storePack(dst, halves.low);
  storePack(dst + size / 2, halves.high);
}

__device__ __forceinline__ Halves operator*(const Halves& left, const Halves& right) {
  return {left.low * right.low, left.high * right.high};
}

__device__ __forceinline__ Halves operator*(const Halves& left, float factor) {
  return {left.low * factor, left.high * factor};
}

// The mean of left * right over one head. Every lane of the warp must participate.
__device__ __forceinline__ float reduceMeanDot(const Halves& left, const Halves& right, int size) {
  const float sum = dot(left.low, right.low) + dot(left.high, right.high);
  return reduceLanes(sum, Sum{}, getHeadLanes(size)) / static_cast<float>(size);
}

__device__ __forceinline__ Halves rotateHalves(const Halves& head, const Pack<>& cosines,
                                               const Pack<>& sines) {
  return {head.low * cosines - head.high * sines, head.high * cosines + head.low * sines};
}

__global__ void ropeAnglesKernel(const int32_t* positions, const float* frequencies, float scale,
                                 Matrix angles) {
  beginDependentKernel();
  const int64_t half = angles.cols / 2;
  forEachColumn<1>(half, [&](int64_t column) {
    const float angle = static_cast<float>(positions[blockIdx.x]) * frequencies[column];
    angles.row<float>(blockIdx.x)[column] = scale * cosf(angle);
    angles.row<float>(blockIdx.x)[half + column] = scale * sinf(angle);
  });
}

// Writes keys and values to `rope.output` if `slots` is null, and otherwise only to `cache`.
template <typename T>
__global__ void ropeKernel(RopeArguments rope, KvCache cache, const int32_t* slots) {
  beginDependentKernel();
  const Heads heads = rope.heads;
  const int64_t row = blockIdx.x;
  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int head = thread / getHeadLanes(heads.size);
  const int offset = thread % getHeadLanes(heads.size) * kPack;
  const int column = head * heads.size + offset;
  const bool isQuery = head < heads.queries;
  const bool isValue = head >= heads.queries + heads.keyValues;
  const bool inPlace = !slots && rope.output.data == rope.input.data;
  const bool isActive = column < heads.width() && !(isValue && inPlace);

  Halves values = isActive ? loadHalves(rope.input.row<T>(row) + column, heads.size) : Halves{};
  if (rope.queryNorm) {
    const float scale = rsqrtf(reduceMeanDot(values, values, heads.size) + rope.epsilon);
    const T* weight = isQuery ? rope.queryNorm.row<T>(0) : rope.keyNorm.row<T>(0);
    if (!isValue) values = values * scale * loadHalves(weight + offset, heads.size);
  }
  if (!isActive) return;
  if (!isValue) {
    const Halves angles = loadHalves(rope.angles.row<float>(row) + offset, heads.size);
    values = rotateHalves(values, angles.low, angles.high);
  }

  if (isQuery || !slots) {
    storeHalves(rope.output.row<T>(row) + column, heads.size, values);
    return;
  }
  const int32_t slot = slots[row];
  if (slot < 0) return;
  const int kvHead = head - heads.queries - (isValue ? heads.keyValues : 0);
  const PageHead<T> page = getPageHead<T>(cache, slot / kPageTokens, kvHead, heads.size);
  T* tokens = isValue ? page.values : page.keys;
  storeHalves(tokens + slot % kPageTokens * heads.size + offset, heads.size, values);
}

// The query heads or the key heads of every row.
struct HeadRange {
  int first;
  int count;
  Matrix norm;
  Matrix partials;  // [heads per grid iteration, headDim]: partial gradients of `norm`.
};

template <typename T>
__global__ void __launch_bounds__(kStreamThreads)
    ropeBackwardKernel(RopeArguments rope, Matrix gradients, HeadRange range) {
  const int size = rope.heads.size;
  const int64_t part = getGlobalThread() / getHeadLanes(size);
  const int offset = threadIdx.x % getHeadLanes(size) * kPack;
  const int64_t total = gradients.rows * range.count;
  Halves normGradient{};

  for (int64_t first = 0; first < total; first += range.partials.rows) {
    // Out-of-range lanes hold zeros, and still participate in the shuffles.
    const bool inBounds = first + part < total;
    const int64_t index = inBounds ? first + part : 0;
    const int64_t row = index / range.count;
    const int64_t column = (range.first + index % range.count) * size + offset;
    const Halves angles = loadHalves(rope.angles.row<float>(row) + offset, size);
    Halves gradient = inBounds ? loadHalves(gradients.row<T>(row) + column, size) : Halves{};
    gradient = rotateHalves(gradient, angles.low, angles.high * -1.0f);

    if (range.norm) {
      const Halves input = loadHalves(rope.input.row<T>(row) + column, size);
      const float scale = rsqrtf(reduceMeanDot(input, input, size) + rope.epsilon);
      const Halves normalized = input * scale;
      normGradient.low = normGradient.low + gradient.low * normalized.low;
      normGradient.high = normGradient.high + gradient.high * normalized.high;
      gradient = gradient * loadHalves(range.norm.row<T>(0) + offset, size);
      const Halves projection = normalized * reduceMeanDot(gradient, normalized, size);
      gradient = Halves{gradient.low - projection.low, gradient.high - projection.high} * scale;
    }
    if (inBounds) storeHalves(gradients.row<T>(row) + column, size, gradient);
  }
  if (range.norm) storeHalves(range.partials.row<float>(part) + offset, size, normGradient);
}

}  // namespace

void CudaBackend::computeRopeAngles(const int32_t* positions, const float* frequencies, float scale,
                                    Matrix angles) {
  launch(getDependentStream(), "computeRopeAngles", ropeAnglesKernel,
         makeRowGrid(angles.rows, angles.cols / 2, 1), positions, frequencies, scale, angles);
}

void CudaBackend::applyRope(const RopeArguments& rope) {
  applyRopeAndStore(rope, {}, nullptr);
}

void CudaBackend::applyRopeAndStore(const RopeArguments& rope, KvCache cache,
                                    const int32_t* slots) {
  const LaunchConfig grid = makeRowGrid(rope.input.rows, rope.heads.width(), 2 * kPack);
  dispatchDtype(dtype_, [&]<typename T>(T) {
    launch(getDependentStream(), "applyRope", ropeKernel<T>, grid, rope, cache, slots);
  });
}

void CudaBackend::applyRopeBackward(const RopeArguments& rope, const RopeGradients& gradients) {
  const Heads heads = rope.heads;
  const auto launchRange = [&](int first, int count, Matrix norm, Matrix normGradient) {
    LaunchConfig grid = makeFlatGrid(gradients.heads.rows * count * getHeadLanes(heads.size));
    grid.blocks = std::min<int64_t>(grid.blocks, residentBlocks_);
    const int64_t partialCount = grid.blocks * grid.threads / getHeadLanes(heads.size);
    Matrix partials{nullptr, Dtype::float32, partialCount, heads.size, heads.size};
    if (norm) partials.data = reserve(scratch_, partials.bytes());
    dispatchDtype(dtype_, [&]<typename T>(T) {
      launch(stream(), "applyRopeBackward", ropeBackwardKernel<T>, grid, rope, gradients.heads,
             HeadRange{first, count, norm, partials});
    });
    if (normGradient) addColumnSums(partials, normGradient);
  };
  launchRange(0, heads.queries, rope.queryNorm, gradients.queryNorm);
  launchRange(heads.queries, heads.keyValues, rope.keyNorm, gradients.keyNorm);
}

}  // namespace cerl::cuda
