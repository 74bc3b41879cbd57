// ldmatrix and mma.sync.
#include "cuda/ptx.cuh"
#include "fragments.h"

namespace cerl::cuda {
namespace {

constexpr int kRows = 16;
constexpr int kColumns = 8;
constexpr int kDepth = 16;
constexpr int kRowBytes = 16;

struct LoadOperands {
  const Bfloat16* row;
  Bfloat16 elements[8];
};

template <bool Transposed>
Words<4> runLdmatrix(const void* row, sim::Location location) {
  sim::checkAccess(sim::Space::shared, row, kRowBytes);
  LoadOperands local{static_cast<const Bfloat16*>(row), {}};
  sim::runWarpInstruction(location, &local, [](const sim::Lanes& lanes) {
    for (int lane = 0; lane < sim::kWarpSize; ++lane) {
      for (int element = 0; element < 8; ++element) {
        const sim::Coord coord = sim::getLdmatrixCoord(lane, element, Transposed);
        lanes.get<LoadOperands>(lane).elements[element] =
            lanes.get<LoadOperands>(coord.row).row[coord.column];
      }
    }
  });
  return std::bit_cast<Words<4>>(local.elements);
}

struct MmaOperands {
  float* sums;
  Bfloat16 left[8];
  Bfloat16 right[4];
};

void runMma(const sim::Lanes& lanes) {
  float left[kRows][kDepth];
  float right[kDepth][kColumns];
  for (int lane = 0; lane < sim::kWarpSize; ++lane) {
    const MmaOperands& operands = lanes.get<MmaOperands>(lane);
    for (int element = 0; element < 8; ++element) {
      const auto [row, column] = sim::getCoordA(lane, element);
      left[row][column] = toFloat(operands.left[element]);
    }
    for (int element = 0; element < 4; ++element) {
      const auto [row, column] = sim::getCoordB(lane, element);
      right[row][column] = toFloat(operands.right[element]);
    }
  }
  float sums[kRows][kColumns] = {};
  for (int step = 0; step < kDepth; ++step) {
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        sums[row][column] += left[row][step] * right[step][column];
      }
    }
  }
  for (int lane = 0; lane < sim::kWarpSize; ++lane) {
    for (int element = 0; element < 4; ++element) {
      const auto [row, column] = sim::getCoordC(lane, element);
      lanes.get<MmaOperands>(lane).sums[element] += sums[row][column];
    }
  }
}

}  // namespace

Words<4> loadMatrices(const void* row, sim::Location location) {
  return runLdmatrix<false>(row, location);
}

Words<4> loadMatricesTransposed(const void* row, sim::Location location) {
  return runLdmatrix<true>(row, location);
}

void multiplyAdd(float (&sums)[4], Words<4> left, Words<2> right, sim::Location location) {
  MmaOperands local{sums, {}, {}};
  memcpy(local.left, &left, sizeof left);
  memcpy(local.right, &right, sizeof right);
  sim::runWarpInstruction(location, &local, runMma);
}

}  // namespace cerl::cuda
