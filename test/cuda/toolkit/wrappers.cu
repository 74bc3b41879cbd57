// One kernel, built with the wrappers of ptx.cuh or, with -DUSE_CUTE, with CuTe and toolkit
// intrinsics.
#include <cuda_bf16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/ptx.cuh"

using namespace cerl::cuda;
using Row = cute::uint128_t;

extern "C" __global__ void kernel(const Row* src, int count, float* data) {
  Row* rows = getShared<Row[64]>() + threadIdx.x;
  float sums[4] = {data[0], data[1], data[2], data[3]};
#ifdef USE_CUTE
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Row>::copy(*src, *rows, threadIdx.x < count);
  cute::cp_async_wait<0>();
  uint32_t a[4];
  uint32_t b[4];
  cute::SM75_U32x4_LDSM_N::copy(rows[0], a[0], a[1], a[2], a[3]);
  cute::SM75_U16x8_LDSM_T::copy(rows[32], b[0], b[1], b[2], b[3]);
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2],
                                            a[3], b[2], b[3], sums[0], sums[1], sums[2], sums[3]);
  const auto round = [](float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  };
#else
  copyAsync(rows, src, threadIdx.x < count);
  waitForCopies();
  const Words<4> a = loadMatrices(rows);
  const Words<4> b = loadMatricesTransposed(rows + 32);
  multiplyAdd(sums, a, {b.data[2], b.data[3]});
  const auto round = packBfloat16;
#endif
  storeWords(data, Words<2>{round(sums[0], sums[1]), round(sums[2], sums[3])});
}
