// Prints the number of simulator fragment coordinates that differ from CuTe's, and the total.
#include <cstdio>
#include <cute/tensor.hpp>

#include "test/cuda-sim/fragments.h"

namespace {

using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
constexpr int kElementBits = 16;

template <typename Actual, typename Expected>
void compareLayouts(const char* name, int elements, Actual getActual, Expected getExpected) {
  int mismatchCount = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < elements; ++element) {
      const sim::Coord actual = getActual(lane, element);
      const sim::Coord expected = getExpected(lane, element);
      mismatchCount += actual.row != expected.row || actual.column != expected.column;
    }
  }
  printf("%s %d/%d\n", name, mismatchCount, 32 * elements);
}

// CuTe indexes A and C in column-major order, and B as its transpose.
template <typename Layout>
sim::Coord getCuteCoord(int lane, int element) {
  const int index = Layout{}(lane, element);
  return {index % 16, index / 16};
}

sim::Coord getCuteCoordB(int lane, int element) {
  const int index = Mma::BLayout{}(lane, element);
  return {index / 8, index % 8};
}

// SrcLayout (the bits that a lane addresses) and DstLayout (those it receives) share bit indices.
template <typename Instruction>
sim::Coord getCuteLoadCoord(int lane, int element) {
  using Traits = cute::Copy_Traits<Instruction>;
  const int bit = typename Traits::DstLayout{}(lane, element * kElementBits);
  for (int row = 0; row < 32; ++row) {
    for (int column = 0; column < 8; ++column) {
      if (typename Traits::SrcLayout{}(row, column * kElementBits) == bit) return {row, column};
    }
  }
  return {-1, -1};
}

sim::Coord getLoadCoord(int lane, int element) {
  return sim::getLdmatrixCoord(lane, element, false);
}

sim::Coord getTransposedCoord(int lane, int element) {
  return sim::getLdmatrixCoord(lane, element, true);
}

}  // namespace

int main() {
  compareLayouts("left", 8, sim::getCoordA, getCuteCoord<Mma::ALayout>);
  compareLayouts("right", 4, sim::getCoordB, getCuteCoordB);
  compareLayouts("sums", 4, sim::getCoordC, getCuteCoord<Mma::CLayout>);
  compareLayouts("ldmatrix", 8, getLoadCoord, getCuteLoadCoord<cute::SM75_U32x4_LDSM_N>);
  compareLayouts("ldmatrix.trans", 8, getTransposedCoord,
                 getCuteLoadCoord<cute::SM75_U16x8_LDSM_T>);
  compareLayouts("mismatched", 8, getLoadCoord, getCuteLoadCoord<cute::SM75_U16x8_LDSM_T>);
}
