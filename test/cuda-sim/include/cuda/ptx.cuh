// Host implementation of cuda/ptx.cuh.
#pragma once

#include <cuda_runtime.h>

#include "cuda/words.h"
#include "model/numbers.h"

namespace cerl::cuda {

template <typename SharedStorage>
SharedStorage& getShared() {
  return *static_cast<SharedStorage*>(sim::getShared(sizeof(SharedStorage)));
}

template <int Count>
Words<Count> loadWords(const void* src) {
  Words<Count> words;
  sim::checkAccess(sim::Space::any, src, sizeof words);
  sim::checkOrderedAccess(src);
  memcpy(&words, src, sizeof words);
  return words;
}

template <int Count>
void storeWords(void* dst, Words<Count> words) {
  sim::checkAccess(sim::Space::any, dst, sizeof words);
  sim::checkOrderedAccess(dst);
  memcpy(dst, &words, sizeof words);
}

inline void copyConstantAsync(void* dst, const void* src, bool isValid) {
  sim::startCopy(dst, src, isValid);
}

inline void prefetchToL2(const void* address) {
  sim::checkAccess(sim::Space::global, address, 1);
}

inline void launchDependents() {}

inline void waitForPreviousKernel() {
  sim::waitForPreviousKernel();
}

inline uint32_t rereadThreadIndex() {
  return threadIdx.x;
}

inline uint32_t packBfloat16(float low, float high) {
  return toBfloat16(low).bits | uint32_t{toBfloat16(high).bits} << 16;
}

inline float fastExp2(float exponent) {
  constexpr float kMinNormalExponent = -126;
  return exponent < kMinNormalExponent ? 0.0f : exp2f(exponent);
}

inline void copyAsync(void* dst, const void* src, bool isValid) {
  sim::checkOrderedAccess(src);
  sim::startCopy(dst, src, isValid);
}

inline void waitForCopies(sim::Location location = sim::Location::current()) {
  sim::finishCopies(location);
}

Words<4> loadMatrices(const void* row, sim::Location location = sim::Location::current());
Words<4> loadMatricesTransposed(const void* row, sim::Location location = sim::Location::current());
void multiplyAdd(float (&sums)[4], Words<4> left, Words<2> right,
                 sim::Location location = sim::Location::current());

}  // namespace cerl::cuda
