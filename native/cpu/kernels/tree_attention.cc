// Attention over a packed tree, forward and backward, in pages of kPageTokens rows.
#include "cpu/kernels/packing.h"
#include "cpu/kernels/query_block.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

constexpr int64_t kBackwardPages = 2;
constexpr int64_t kBackwardRows = kBackwardPages * kPageTokens;
// The backward pass has five GEMMs and the forward pass has two.
constexpr double kBackwardCostRatio = 2.5;

// Block-sparse mask: for each query block, the key pages visible to at least one of its queries.
class VisiblePages {
 public:
  // `blockRows` is a multiple of kPageTokens.
  VisiblePages(const int32_t* ends, int64_t rowCount, int64_t blockRows)
      : ends_(ends, ends + rowCount), starts_{0} {
    ends_.resize(roundUp(rowCount, kPageTokens), 0);
    std::vector<int32_t> pageEnds;
    std::vector<int32_t> activePages;
    for (int64_t first = 0; first < rowCount; first += blockRows) {
      std::erase_if(activePages, [&](int32_t page) { return pageEnds[page] <= first; });
      for (int64_t key = first; key < std::min(rowCount, first + blockRows); key += kPageTokens) {
        activePages.push_back(key / kPageTokens);
        pageEnds.push_back(*std::max_element(&ends_[key], &ends_[key] + kPageTokens));
      }
      pages_.insert(pages_.end(), activePages.begin(), activePages.end());
      starts_.push_back(pages_.size());
    }
  }

  int64_t blockCount() const { return starts_.size() - 1; }
  int64_t pairCount() const { return pages_.size(); }

  // Calls body(pages, count) for the block's pages, kChunkPages at a time.
  template <typename Body>
  void forEachChunk(int64_t block, const Body& body) const {
    for (int64_t first = starts_[block]; first < starts_[block + 1]; first += kChunkPages) {
      body(&pages_[first], std::min(kChunkPages, starts_[block + 1] - first));
    }
  }

  // Returns the visibility to `query` of the kLanes keys starting at `firstKey`.
  CERL_INLINE Mask getMask(int32_t query, int32_t firstKey) const {
    const auto isCausal = hn::Iota(kIntegers, 0) < hn::Set(kIntegers, query - firstKey + 1);
    const auto inSubtree = hn::Set(kIntegers, query) < hn::LoadU(kIntegers, &ends_[firstKey]);
    return hn::RebindMask(kFloats, hn::And(isCausal, inSubtree));
  }

 private:
  std::vector<int32_t> ends_;  // Padded to a page boundary with masked keys.
  std::vector<int64_t> starts_;
  std::vector<int32_t> pages_;
};

// `head` indexes all heads of a row: queries, then keys, then values.
SubMatrix slicePageHead(Matrix matrix, Heads heads, int64_t page, int64_t head) {
  const int64_t first = page * kPageTokens;
  return {matrix.row<Element>(first) + head * heads.size, matrix.stride,
          std::min<int64_t>(kPageTokens, matrix.rows - first), heads.size};
}

// Packs `input` in the KV cache layout, [pages, KV heads, headWords]. `keyHead` and `valueHead` are
// the first heads of `input` that are packed into the key part and the value part.
const Word* packPages(Context& context, Heads heads, Matrix input, int64_t keyHead,
                      int64_t valueHead) {
  const PageLayout layout(heads);
  const int64_t pageCount = divideUp(input.rows, kPageTokens);
  const int64_t pageWords = heads.keyValues * layout.headWords();
  Word* packed = context.scratch.allocate<Word>(pageCount * pageWords);
  context.pool.forEach(pageCount, pageWords * kExponentialCost, [&](int64_t page, int) {
    for (int64_t head = 0; head < heads.keyValues; ++head) {
      Word* dst = packed + page * pageWords + head * layout.headWords();
      packTransposed(slicePageHead(input, heads, page, keyHead + head), kPageTokens, dst);
      packKMajor(slicePageHead(input, heads, page, valueHead + head), kPageSteps, layout.paddedDim,
                 dst + layout.keyWords());
    }
  });
  return packed;
}

// Interleaves kPackFactor adjacent rows into one word per lane.
CERL_INLINE Words interleaveRows(const Floats (&rows)[kPackFactor]) {
  if constexpr (kPackFactor == 1) return hn::BitCast(kWords, rows[0]);
  const Words first = hn::PromoteTo(kWords, roundToBfloat16(rows[0]));
  const Words second = hn::PromoteTo(kWords, roundToBfloat16(rows[kPackFactor - 1]));
  return first | hn::ShiftLeft<kHalfWordBits>(second);
}

// One thread processes all rows of a query head, so the summation order is fixed.
class TreeBackward {
 public:
  TreeBackward(Context& context, const TreeAttention& attention, Matrix outputGradient,
               Matrix inputGradient)
      : attention_(attention),
        heads_(attention.heads),
        layout_(heads_),
        outputGradient_(outputGradient),
        inputGradient_(inputGradient),
        visible_(attention.ends, attention.input.rows, kBackwardRows),
        headStride_(roundUp(attention.input.rows, kPageTokens) * layout_.paddedDim) {
    const int64_t firstKey = heads_.queries;
    const int64_t firstValue = firstKey + heads_.keyValues;
    keys_ = packPages(context, heads_, attention.input, firstKey, firstKey);
    values_ = packPages(context, heads_, attention.input, firstValue, firstValue);
    keySums_ = context.scratch.allocate<float>(heads_.queries * headStride_);
    valueSums_ = context.scratch.allocate<float>(heads_.queries * headStride_);
    blockPages_ = context.allocatePerThread<Word>(2 * kBackwardPages * layout_.valueWords());
    querySums_ = context.allocatePerThread<float>(kBackwardRows * layout_.paddedDim);
    chunks_ = context.allocatePerThread<char>(sizeof(Chunk));
  }

  void run(ThreadPool& pool) {
    const double cost =
        kBackwardCostRatio * visible_.pairCount() * kBackwardRows * estimatePageCost(heads_);
    pool.runTasks(heads_.queries, heads_.queries * cost, [&](int64_t head, int thread) {
      std::fill_n(keySums_ + head * headStride_, headStride_, 0.0f);
      std::fill_n(valueSums_ + head * headStride_, headStride_, 0.0f);
      for (int64_t block = 0; block < visible_.blockCount(); ++block) runBlock(head, block, thread);
    });
    pool.forEach(inputGradient_.rows, 2 * heads_.queryWidth() * kElementCost,
                 [&](int64_t row, int) {
                   Element* keys = inputGradient_.row<Element>(row) + heads_.queryWidth();
                   sumGroups(keySums_, row, keys);
                   sumGroups(valueSums_, row, keys + heads_.keyValues * heads_.size);
                 });
  }

 private:
  // Intermediates for one query block and one key chunk.
  struct Chunk {
    float scores[kBackwardRows][kScoreStride];
    float weightGradients[kBackwardRows][kScoreStride];
    Element scoreGradients[kBackwardRows][kScoreStride];
    // Packed by adjacent queries, for the reductions over queries.
    Word packedWeights[kBackwardRows / kPackFactor][kScoreStride];
    Word packedScoreGrads[kBackwardRows / kPackFactor][kScoreStride];
    // Per query. Zero for padding rows.
    float logSumExps[kBackwardRows];
    float deltas[kBackwardRows];
  };

  void runBlock(int64_t head, int64_t block, int thread) {
    const int64_t first = block * kBackwardRows;
    const int64_t rowCount = std::min(kBackwardRows, inputGradient_.rows - first);
    const int64_t pageCount = divideUp(rowCount, kPageTokens);
    const int64_t width = layout_.paddedDim;
    Chunk& chunk = *reinterpret_cast<Chunk*>(chunks_[thread]);
    float* querySums = querySums_[thread];
    loadQueryStats(chunk, head, first, rowCount);

    // Each page holds the packed queries, then the packed output gradients.
    const Word* queryPages[kBackwardPages];
    for (int64_t index = 0; index < pageCount; ++index) {
      const int64_t page = block * kBackwardPages + index;
      Word* dst = blockPages_[thread] + 2 * index * layout_.valueWords();
      packKMajor(slicePageHead(attention_.input, heads_, page, head), kPageSteps, width, dst);
      packKMajor(slicePageHead(outputGradient_, heads_, page, head), kPageSteps, width,
                 dst + layout_.valueWords());
      queryPages[index] = dst;
    }

    const auto getOperand = [&](Matrix matrix) {
      const Element* values = matrix.row<Element>(first) + head * heads_.size;
      return LeftOperand{asWords(values), matrix.stride / kPackFactor, 1};
    };
    bool started = false;
    visible_.forEachChunk(block, [&](const int32_t* pages, int64_t count) {
      const Word* keys[kChunkPages];
      const Word* values[kChunkPages];
      for (int64_t index = 0; index < count; ++index) {
        const int64_t slot = int64_t{pages[index]} * heads_.keyValues + head / heads_.group();
        keys[index] = keys_ + slot * layout_.headWords();
        values[index] = values_ + slot * layout_.headWords();
      }
      computeScores(layout_, getOperand(attention_.input), rowCount, {keys, count, 0},
                    chunk.scores[0]);
      computeScores(layout_, getOperand(outputGradient_), rowCount, {values, count, 0},
                    chunk.weightGradients[0]);
      softmaxBackward(chunk, first, pageCount * kPageTokens, pages, count);
      accumulateValues(layout_, {asWords(chunk.scoreGradients[0]), kScoreStride / kPackFactor, 1},
                       rowCount, {keys, count, layout_.keyWords()}, querySums, started);
      started = true;
      for (int64_t index = 0; index < count; ++index) {
        const int64_t token = index * kPageTokens;
        const int64_t offset = head * headStride_ + pages[index] * width * kPageTokens;
        accumulateValues(layout_, {&chunk.packedScoreGrads[0][token], 1, kScoreStride}, kPageTokens,
                         {queryPages, pageCount, 0}, keySums_ + offset, true);
        accumulateValues(layout_, {&chunk.packedWeights[0][token], 1, kScoreStride}, kPageTokens,
                         {queryPages, pageCount, layout_.valueWords()}, valueSums_ + offset, true);
      }
    });

    for (int64_t row = 0; row < rowCount; ++row) {
      Element* dst = inputGradient_.row<Element>(first + row) + head * heads_.size;
      forEachVector(heads_.size, [&](int64_t col, int64_t count) {
        store(load(querySums + row * width + col), dst + col, count);
      });
    }
  }

  void loadQueryStats(Chunk& chunk, int64_t head, int64_t first, int64_t rowCount) const {
    std::fill_n(chunk.logSumExps, kBackwardRows, 0.0f);
    std::fill_n(chunk.deltas, kBackwardRows, 0.0f);
    for (int64_t row = 0; row < rowCount; ++row) {
      const Element* output = attention_.output.row<Element>(first + row) + head * heads_.size;
      const Element* outputGrad = outputGradient_.row<Element>(first + row) + head * heads_.size;
      Floats products = setZero();
      forEachVector(heads_.size, [&](int64_t col, int64_t count) {
        products = hn::MulAdd(load(output + col, count), load(outputGrad + col, count), products);
      });
      chunk.deltas[row] = reduceSum(products);
      chunk.logSumExps[row] = attention_.logSumExps.row<float>(first + row)[head];
    }
  }

  // Padding rows are fully masked, so their results are zero regardless of their scores.
  void softmaxBackward(Chunk& chunk, int64_t first, int64_t rowCount, const int32_t* pages,
                       int64_t count) const {
    const Floats scale = splat(getScoreScale(heads_));
    const Floats gradScale = splat(getScoreScale(heads_) / kLog2E);
    for (int64_t step = 0; step < rowCount / kPackFactor; ++step) {
      for (size_t token = 0; token < static_cast<size_t>(count * kPageTokens); token += kLanes) {
        const int32_t key = pages[token / kPageTokens] * kPageTokens + token % kPageTokens;
        Floats weights[kPackFactor];
        Floats gradients[kPackFactor];
        CERL_UNROLL
        for (int64_t part = 0; part < kPackFactor; ++part) {
          const int64_t row = step * kPackFactor + part;
          const Mask mask = visible_.getMask(first + row, key);
          const Floats weight = fastExp2(
              hn::MulSub(load(&chunk.scores[row][token]), scale, splat(chunk.logSumExps[row])));
          const Floats centered =
              load(&chunk.weightGradients[row][token]) - splat(chunk.deltas[row]);
          weights[part] = hn::IfThenElseZero(mask, weight);
          gradients[part] = hn::IfThenElseZero(mask, weight * centered * gradScale);
          store(gradients[part], &chunk.scoreGradients[row][token]);
        }
        hn::StoreU(interleaveRows(weights), kWords, &chunk.packedWeights[step][token]);
        hn::StoreU(interleaveRows(gradients), kWords, &chunk.packedScoreGrads[step][token]);
      }
    }
  }

  // Sums the gradients of the query heads that share each KV head.
  void sumGroups(const float* sums, int64_t row, Element* dst) const {
    const int64_t group = heads_.group();
    sums += row * layout_.paddedDim;
    for (int64_t head = 0; head < heads_.keyValues; ++head, sums += group * headStride_) {
      forEachVector(heads_.size, [&](int64_t col, int64_t count) {
        Floats sum = setZero();
        for (int64_t groupIndex = 0; groupIndex < group; ++groupIndex) {
          sum += load(sums + groupIndex * headStride_ + col);
        }
        store(sum, dst + head * heads_.size + col, count);
      });
    }
  }

  const TreeAttention& attention_;
  const Heads heads_;
  const PageLayout layout_;
  const Matrix outputGradient_;
  const Matrix inputGradient_;
  const VisiblePages visible_;
  const int64_t headStride_;  // Floats per query head: [padded rows, paddedDim].
  const Word* keys_;
  const Word* values_;
  float* keySums_;
  float* valueSums_;
  PerThread<Word> blockPages_;
  PerThread<float> querySums_;
  PerThread<char> chunks_;
};

}  // namespace

void CpuBackend::treeAttention(const TreeAttention& attention) {
  Context& context = beginOperation();
  const Heads heads = attention.heads;
  const Matrix input = attention.input;
  const VisiblePages visible(attention.ends, input.rows, kPageTokens);
  const Word* packed =
      packPages(context, heads, input, heads.queries, heads.queries + heads.keyValues);
  const int64_t pageWords = heads.keyValues * PageLayout(heads).headWords();
  const QueryScratch scratch(context, heads, kPageTokens);

  const int64_t headsPerTask = getKvHeadsPerBlock(heads);
  const int64_t taskCount = heads.keyValues / headsPerTask * visible.blockCount();
  const double cost = visible.pairCount() * kPageTokens * heads.queries * estimatePageCost(heads);
  context.pool.runTasks(taskCount, cost, [&](int64_t task, int thread) {
    const int64_t index = task % visible.blockCount();
    const int64_t first = index * kPageTokens;
    const Matrix rows = input.slice(first, std::min<int64_t>(kPageTokens, input.rows - first));
    QueryBlock block(scratch, thread, heads, rows, task / visible.blockCount() * headsPerTask);
    visible.forEachChunk(index, [&](const int32_t* pages, int64_t count) {
      const Word* addresses[kChunkPages];
      for (int64_t page = 0; page < count; ++page)
        addresses[page] = packed + pages[page] * pageWords;
      block.addPages(addresses, count, [&](int64_t row, int64_t page, int64_t token) {
        return visible.getMask(first + row, pages[page] * kPageTokens + token);
      });
    });
    block.writeOutput(heads, attention.output.row<Element>(first),
                      attention.logSumExps ? attention.logSumExps.row<float>(first) : nullptr);
  });
}

void CpuBackend::treeAttentionBackward(const TreeAttention& attention, Matrix outputGradient,
                                       Matrix inputGradient) {
  TreeBackward(beginOperation(), attention, outputGradient, inputGradient).run(context_.pool);
}

}  // namespace cerl::cpu::CERL_VARIANT
