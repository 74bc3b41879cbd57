// All inline PTX and vectorized accesses: the only kernel header that the simulator replaces.
#pragma once

#include <cuda_runtime.h>

#include "cuda/words.h"

namespace cerl::cuda {

// The block's dynamic shared memory, laid out as one `SharedStorage` struct.
template <typename SharedStorage>
__device__ __forceinline__ SharedStorage& getShared() {
  extern __shared__ __align__(128) unsigned char sharedBytes[];
  return *reinterpret_cast<SharedStorage*>(sharedBytes);
}

// One access to global or shared memory, which must be aligned to its size.
template <int Count>
__device__ __forceinline__ Words<Count> loadWords(const void* src) {
  return *static_cast<const Words<Count>*>(src);
}

template <int Count>
__device__ __forceinline__ void storeWords(void* dst, Words<Count> words) {
  *static_cast<Words<Count>*>(dst) = words;
}

__device__ __forceinline__ void prefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Allows a dependent kernel to start once every block has called this or exited.
__device__ __forceinline__ void launchDependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In a dependent kernel, waits until the previous kernel completes and its writes are visible.
__device__ __forceinline__ void waitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A volatile read of threadIdx.x. Values derived from it are rematerialized at their use, so they
// do not occupy registers during earlier loops.
__device__ __forceinline__ uint32_t rereadThreadIndex() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ uint32_t packBfloat16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float fastExp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ __forceinline__ uint32_t toSharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a 16-byte copy from global to shared memory. Zero-fills `dst` if `isValid` is false.
__device__ __forceinline__ void copyAsync(void* dst, const void* src, bool isValid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(toSharedAddress(dst)), "l"(__cvta_generic_to_global(src)),
                 "r"(isValid ? 16 : 0)
               : "memory");
}

// `copyAsync` from memory that no running kernel writes. Allowed before `waitForPreviousKernel`.
__device__ __forceinline__ void copyConstantAsync(void* dst, const void* src, bool isValid) {
  copyAsync(dst, src, isValid);
}

// Waits for this thread's copies. Other threads may read them after the next barrier.
__device__ __forceinline__ void waitForCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8 m + r passes the address of row r of matrix
// m, and word m of lane 4 r + c receives columns 2 c and 2 c + 1 of that row.
__device__ __forceinline__ Words<4> loadMatrices(const void* row) {
  Words<4> dst;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(dst.data[0]), "=r"(dst.data[1]), "=r"(dst.data[2]), "=r"(dst.data[3])
               : "r"(toSharedAddress(row))
               : "memory");
  return dst;
}

// `loadMatrices` with each matrix transposed.
__device__ __forceinline__ Words<4> loadMatricesTransposed(const void* row) {
  Words<4> dst;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(dst.data[0]), "=r"(dst.data[1]), "=r"(dst.data[2]), "=r"(dst.data[3])
               : "r"(toSharedAddress(row))
               : "memory");
  return dst;
}

// sums[16, 8] += left[16, 16] * right[16, 8], in bfloat16. Lane 4 r + c holds:
//   left:  word w is row r + 8 (w % 2), columns 2 c + 8 (w / 2) and the next;
//   right: word w is column r, rows 2 c + 8 w and the next;
//   sums:  element e is row r + 8 (e / 2), column 2 c + e % 2.
__device__ __forceinline__ void multiplyAdd(float (&sums)[4], Words<4> left, Words<2> right) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.data[0]), "r"(left.data[1]), "r"(left.data[2]), "r"(left.data[3]),
        "r"(right.data[0]), "r"(right.data[1]));
}

}  // namespace cerl::cuda
