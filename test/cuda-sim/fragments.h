// The fragment layouts of mma.m16n8k16 and ldmatrix, from the PTX manual.
// test/cuda/toolkit/layouts.cu compares them with CuTe's.
#pragma once

namespace sim {

struct Coord {
  int row;
  int column;
};

// The 16 x 16 A operand, with 8 elements per lane.
constexpr Coord getCoordA(int lane, int element) {
  return {lane / 4 + element / 2 % 2 * 8, lane % 4 * 2 + element % 2 + element / 4 * 8};
}

// The 16 x 8 B operand, with 4 elements per lane.
constexpr Coord getCoordB(int lane, int element) {
  return {lane % 4 * 2 + element % 2 + element / 2 * 8, lane / 4};
}

// The 16 x 8 accumulator, with 4 elements per lane.
constexpr Coord getCoordC(int lane, int element) {
  return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
}

// The 32 x 8 source of ldmatrix.x4, where lane r addresses row r. Each lane receives 8 elements.
constexpr Coord getLdmatrixCoord(int lane, int element, bool transposed) {
  const int matrix = element / 2;
  const int index = lane % 4 * 2 + element % 2;
  return transposed ? Coord{matrix * 8 + index, lane / 4} : Coord{matrix * 8 + lane / 4, index};
}

}  // namespace sim
