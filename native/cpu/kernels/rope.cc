// Per-head RMSNorm, RoPE, and the KV cache write.
#include "cpu/kernels/pages.h"
#include "cpu/kernels/reduce.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

// Elements i and i + half of a head.
struct Pairs {
  Floats low;
  Floats high;
};

template <typename T>
CERL_INLINE Pairs loadPairs(const T* src, int64_t half, int64_t count) {
  return {load(src, count), load(src + half, count)};
}

template <typename T>
CERL_INLINE void storePairs(Pairs pairs, T* dst, int64_t half, int64_t count) {
  store(pairs.low, dst, count);
  store(pairs.high, dst + half, count);
}

CERL_INLINE Pairs operator*(Pairs left, Pairs right) {
  return {left.low * right.low, left.high * right.high};
}

CERL_INLINE Pairs operator*(Pairs pairs, float scale) {
  return {pairs.low * splat(scale), pairs.high * splat(scale)};
}

CERL_INLINE Pairs rotatePairs(Pairs pairs, Floats cosine, Floats sine) {
  return {hn::NegMulAdd(pairs.high, sine, pairs.low * cosine),
          hn::MulAdd(pairs.low, sine, pairs.high * cosine)};
}

const Element* getNormWeight(const RopeArguments& rope, int64_t head) {
  const Matrix& norm = head < rope.heads.queries ? rope.queryNorm : rope.keyNorm;
  return static_cast<const Element*>(norm.data);
}

double estimateRopeCost(const RopeArguments& rope) {
  return 2 * rope.heads.width() * kElementCost;
}

// Writes the queries and keys of the output.
void rotateRow(const RopeArguments& rope, int64_t row) {
  const int64_t headDim = rope.heads.size;
  const int64_t half = headDim / 2;
  const int64_t rotatedHeads = rope.heads.queries + rope.heads.keyValues;
  const float* angles = rope.angles.row<float>(row);
  const Element* input = rope.input.row<Element>(row);
  Element* output = rope.output.row<Element>(row);
  for (int64_t head = 0; head < rotatedHeads; ++head, input += headDim, output += headDim) {
    const Element* weight = getNormWeight(rope, head);
    const float scale = weight ? computeInverseRms(input, headDim, rope.epsilon) : 1;
    forEachVector(half, [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
      Pairs pairs = loadPairs(input + col, half, count);
      if (weight) pairs = pairs * scale * loadPairs(weight + col, half, count);
      const auto [cosine, sine] = loadPairs(angles + col, half, count);
      storePairs(rotatePairs(pairs, cosine, sine), output + col, half, count);
    });
  }
}

// `weightSums` is [2, headDim]: the query norm's gradient, then the key norm's.
void rotateRowBackward(const RopeArguments& rope, Element* gradient, int64_t row,
                       float* weightSums) {
  const int64_t headDim = rope.heads.size;
  const int64_t half = headDim / 2;
  const int64_t rotatedHeads = rope.heads.queries + rope.heads.keyValues;
  const float* angles = rope.angles.row<float>(row);
  const auto applyInverseRotation = [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
    const auto [cosine, sine] = loadPairs(angles + col, half, count);
    return rotatePairs(loadPairs(gradient + col, half, count), cosine, hn::Neg(sine));
  };

  for (int64_t head = 0; head < rotatedHeads; ++head, gradient += headDim) {
    const Element* weight = getNormWeight(rope, head);
    if (!weight) {
      forEachVector(half, [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
        storePairs(applyInverseRotation(col, count), gradient + col, half, count);
      });
      continue;
    }
    const Element* input = rope.input.row<Element>(row) + head * headDim;
    const float scale = computeInverseRms(input, headDim, rope.epsilon);
    float* sums = weightSums + (head < rope.heads.queries ? 0 : headDim);
    Floats products = setZero();
    forEachVector(half, [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
      const Pairs product =
          applyInverseRotation(col, count) * loadPairs(input + col, half, count) * scale;
      const auto [low, high] = loadPairs(sums + col, half, count);
      storePairs({low + product.low, high + product.high}, sums + col, half, count);
      const Pairs weighted = product * loadPairs(weight + col, half, count);
      products += weighted.low + weighted.high;
    });
    const float mean = reduceSum(products) / headDim;
    forEachVector(half, [&](int64_t col, int64_t count) CERL_INLINE_LAMBDA {
      const Pairs weighted =
          applyInverseRotation(col, count) * loadPairs(weight + col, half, count);
      const Pairs projection = loadPairs(input + col, half, count) * (scale * mean);
      const Pairs projected{weighted.low - projection.low, weighted.high - projection.high};
      storePairs(projected * scale, gradient + col, half, count);
    });
  }
}

void storeToken(Heads heads, const Element* keys, const Element* values, Word* page,
                int64_t token) {
  const PageLayout layout(heads);
  for (int64_t head = 0; head < heads.keyValues; ++head) {
    Word* keyPart = page + head * layout.headWords() + token;
    for (int64_t step = 0; step < layout.steps; ++step) {
      memcpy(keyPart + step * kPageTokens, keys + head * heads.size + step * kPackFactor,
             sizeof(Word));
    }
    // Store half words: another thread may be writing the adjacent token in the same word.
    Word* words = keyPart - token + layout.keyWords() + token / kPackFactor * layout.paddedDim;
    Element* valuePart = reinterpret_cast<Element*>(words) + token % kPackFactor;
    for (int64_t element = 0; element < heads.size; ++element) {
      valuePart[element * kPackFactor] = values[head * heads.size + element];
    }
  }
}

}  // namespace

void CpuBackend::applyRope(const RopeArguments& rope) {
  const int64_t valueWidth = rope.heads.keyValues * rope.heads.size;
  const int64_t firstValue = rope.heads.width() - valueWidth;
  context_.pool.forEach(rope.input.rows, estimateRopeCost(rope), [&](int64_t row, int) {
    rotateRow(rope, row);
    if (rope.output.data == rope.input.data) return;
    std::copy_n(rope.input.row<Element>(row) + firstValue, valueWidth,
                rope.output.row<Element>(row) + firstValue);
  });
}

void CpuBackend::applyRopeBackward(const RopeArguments& rope, const RopeGradients& gradients) {
  const int64_t headDim = rope.heads.size;
  const auto processRow = [&](int64_t row, float* sums) {
    rotateRowBackward(rope, gradients.heads.row<Element>(row), row, sums);
  };
  const float* totals = reduceRows(beginOperation(), gradients.heads.rows, 2 * headDim,
                                   estimateRopeCost(rope), processRow);
  if (!gradients.queryNorm) return;
  addRow(totals, gradients.queryNorm.row<float>(0), headDim);
  addRow(totals + headDim, gradients.keyNorm.row<float>(0), headDim);
}

void CpuBackend::applyRopeAndStore(const RopeArguments& rope, KvCache cache, const int32_t* slots) {
  const Heads heads = rope.heads;
  const int64_t firstValue = heads.queryWidth() + heads.keyValues * heads.size;
  // Storing one token writes to most cache lines of the page's key part.
  const double storeCost = heads.keyValues * PageLayout(heads).steps * kCacheLine * kMemoryByteCost;
  const double cost = estimateRopeCost(rope) + storeCost;
  context_.pool.forEach(rope.input.rows, cost, [&](int64_t row, int) {
    rotateRow(rope, row);
    if (slots[row] < 0) return;
    char* page = static_cast<char*>(cache.data) + slots[row] / kPageTokens * cache.pageStride;
    storeToken(heads, rope.output.row<Element>(row) + heads.queryWidth(),
               rope.input.row<Element>(row) + firstValue, reinterpret_cast<Word*>(page),
               slots[row] % kPageTokens);
  });
}

}  // namespace cerl::cpu::CERL_VARIANT
