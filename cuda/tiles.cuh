// Warp-level MMA on tiles of 16 rows by HeadDim columns. ptx.cuh documents the fragment layouts. A
// lane holds two rows of a result: row lane / 4 (`half` 0) and row lane / 4 + 8 (`half` 1).
#pragma once

#include "cuda/cuda_backend.h"
#include "cuda/reduce.cuh"

namespace cerl::cuda {

constexpr int kTileRows = 16;
constexpr int kAttentionWarps = kAttentionTile / kTileRows;
constexpr int kAttentionThreads = kAttentionWarps * kWarpSize;
constexpr int kLanesPerRow = 4;

__device__ __forceinline__ int getLaneRow(int half) {
  return getLane() / kLanesPerRow + half * kPack;
}

// The first of a lane's two columns in every pack.
__device__ __forceinline__ int getLaneColumn() {
  return getLane() % kLanesPerRow * 2;
}

// A shared memory tile. Packs are XOR-swizzled, so that ldmatrix has no bank conflicts.
template <int HeadDim>
struct alignas(128) Tile {
  static constexpr int kPacks = HeadDim / kPack;
  static constexpr int kPacksPerLine = 8;  // 32 banks cover 128 bytes.
  static constexpr int kSwizzleWidth = kPacks < kPacksPerLine ? kPacks : kPacksPerLine;

  Bfloat16 elements[kTileRows * HeadDim];

  __device__ __forceinline__ Bfloat16* getPack(uint32_t row, uint32_t index) {
    const uint32_t swizzle = row / (kPacksPerLine / kSwizzleWidth) % kSwizzleWidth;
    const uint32_t swizzled =
        (index % kSwizzleWidth ^ swizzle) + index / kSwizzleWidth * kSwizzleWidth;
    return elements + row * HeadDim + swizzled * kPack;
  }

  // Distributes the packs over a warp. Calls body(row, address in the tile, address in `rows`).
  template <typename Element, typename Body>
  __device__ __forceinline__ void forEachPack(Element* rows, int64_t stride, Body body) {
    constexpr int kRowsPerPass = kWarpSize / kPacks;
    const uint32_t lane = rereadThreadIndex() % kWarpSize;
    rows += lane / kPacks * stride + lane % kPacks * kPack;
#pragma unroll
    for (int first = 0; first < kTileRows; first += kRowsPerPass) {
      const uint32_t row = first + lane / kPacks;
      body(static_cast<int>(row), getPack(row, lane % kPacks), rows);
      rows += kRowsPerPass * stride;
    }
  }

  // Rows from `count` on are zero-filled and not read.
  __device__ __forceinline__ void copyFrom(const Bfloat16* rows, int64_t stride, int count) {
    forEachPack(rows, stride, [&](int row, Bfloat16* dst, const Bfloat16* src) {
      copyAsync(dst, src, row < count);
    });
  }

  // Loads columns [16 step, 16 step + 16) as an A fragment.
  __device__ __forceinline__ Words<4> getFragmentA(int step) {
    return loadMatrices(getLdmatrixRow(step));
  }

  // Loads the same columns as two B fragments: words 0 and 1 hold the first 8 columns.
  __device__ __forceinline__ Words<4> getFragmentB(int step) {
    return loadMatricesTransposed(getLdmatrixRow(step));
  }

  // Loads their transpose as two B fragments: words 0 and 1 hold the first 8 rows.
  __device__ __forceinline__ Words<4> getTransposedB(int step) {
    const int lane = getLane();
    return loadMatrices(
        getPack(lane / kTileRows * kPack + lane % kPack, 2 * step + lane / kPack % 2));
  }

 private:
  __device__ __forceinline__ Bfloat16* getLdmatrixRow(int step) {
    return getPack(getLane() % kTileRows, 2 * step + getLane() / kTileRows);
  }
};

// A tile in registers, as A fragments.
template <int HeadDim>
struct RegisterTile {
  Words<4> steps[HeadDim / kTileRows];

  __device__ __forceinline__ void loadRow(int half, const Bfloat16* row) {
#pragma unroll
    for (int index = 0; index < HeadDim / kPack; ++index) {
      const Bfloat16* pair = row + index * kPack + getLaneColumn();
      steps[index / 2].data[index % 2 * 2 + half] = loadWords<1>(pair).data[0];
    }
  }

  __device__ __forceinline__ Words<4> getFragmentA(int step) const { return steps[step]; }
};

// A float32 accumulator of 16 rows.
template <int Columns>
struct Accum {
  float packs[Columns / kPack][4] = {};

  // Calls body(value, the corresponding value of `other`, half, column).
  template <typename Body>
  __device__ __forceinline__ void forEachWith(const Accum& other, Body body) {
#pragma unroll
    for (int index = 0; index < Columns / kPack; ++index) {
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        const int column = index * kPack + getLaneColumn() + element % 2;
        body(packs[index][element], other.packs[index][element], element / 2, column);
      }
    }
  }

  // Calls body(value, half, column).
  template <typename Body>
  __device__ __forceinline__ void forEach(Body body) {
    forEachWith(*this,
                [&](float& value, float, int half, int column) { body(value, half, column); });
  }

  // Adds left * right to columns [16 step, 16 step + 16).
  __device__ __forceinline__ void add(int step, Words<4> left, Words<4> right) {
    multiplyAdd(packs[2 * step], left, {right.data[0], right.data[1]});
    multiplyAdd(packs[2 * step + 1], left, {right.data[2], right.data[3]});
  }

  // Converts those columns to a bfloat16 A fragment. The layouts match, so no shuffle is required.
  __device__ __forceinline__ Words<4> getFragmentA(int step) const {
    const float* first = packs[2 * step];
    const float* second = packs[2 * step + 1];
    return {packBfloat16(first[0], first[1]), packBfloat16(first[2], first[3]),
            packBfloat16(second[0], second[1]), packBfloat16(second[2], second[3])};
  }
};

// Returns left * tiles^T, over the first `Rows` rows of `tiles`.
template <int Rows, int HeadDim, typename Left>
__device__ __forceinline__ Accum<Rows> computeDots(Left& left, Tile<HeadDim>* tiles) {
  Accum<Rows> dots;
#pragma unroll
  for (int step = 0; step < HeadDim / kTileRows; ++step) {
    const Words<4> words = left.getFragmentA(step);
#pragma unroll
    for (int tile = 0; tile < Rows / kTileRows; ++tile) {
      dots.add(tile, words, tiles[tile].getTransposedB(step));
    }
  }
  return dots;
}

// sums += weights * tiles
template <int Rows, int HeadDim>
__device__ __forceinline__ void addWeightedRows(Accum<HeadDim>& sums, const Accum<Rows>& weights,
                                                Tile<HeadDim>* tiles) {
#pragma unroll
  for (int tile = 0; tile < Rows / kTileRows; ++tile) {
    const Words<4> words = weights.getFragmentA(tile);
#pragma unroll
    for (int step = 0; step < HeadDim / kTileRows; ++step) {
      sums.add(step, words, tiles[tile].getFragmentB(step));
    }
  }
}

// Stores the first `count` rows with vectorized writes. No other warp may be using `staging`.
template <int HeadDim>
__device__ __forceinline__ void storeRows(const Accum<HeadDim>& sums, Tile<HeadDim>& staging,
                                          Bfloat16* rows, int64_t stride, int count) {
#pragma unroll
  for (int step = 0; step < HeadDim / kTileRows; ++step) {
    const Words<4> words = sums.getFragmentA(step);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Bfloat16* pack = staging.getPack(getLaneRow(word % 2), 2 * step + word / 2);
      storeWords(pack + getLaneColumn(), Words<1>{words.data[word]});
    }
  }
  __syncwarp();
  staging.forEachPack(rows, stride, [&](int row, const Bfloat16* src, Bfloat16* dst) {
    if (row < count) storeWords(dst, loadWords<4>(src));
  });
}

// One stage of a double-buffered cp.async pipeline. Warp w copies keys[w] and values[w].
template <int HeadDim>
struct KeyValueStage {
  Tile<HeadDim> keys[kAttentionWarps];
  Tile<HeadDim> values[kAttentionWarps];
};

template <int HeadDim>
struct KeyValueStages {
  KeyValueStage<HeadDim> stages[2];
};

}  // namespace cerl::cuda
