// Paged attention. Each item's pages are read once for all of its rows.
#include "cpu/kernels/query_block.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

// `positions` has one element per row of `item`.
void processItem(QueryBlock& block, const AttentionItem& item, const int32_t* positions,
                 KvCache cache, const PageRun* runs) {
  const int32_t maxPosition = *std::max_element(positions, positions + item.rowCount);
  const PageRun* next = runs + item.firstRun;
  const PageRun* end = next + item.runCount;
  while (next != end) {
    const Word* pages[kChunkPages];
    PageRun chunk[kChunkPages];
    int64_t count = 0;
    for (; next != end && count < kChunkPages; ++next) {
      if (next->position > maxPosition) continue;
      const char* page = static_cast<const char*>(cache.data) + next->page * cache.pageStride;
      pages[count] = reinterpret_cast<const Word*>(page);
      chunk[count++] = *next;
    }
    if (count == 0) return;
    block.addPages(pages, count, [&](int64_t row, int64_t page, int64_t token) CERL_INLINE_LAMBDA {
      const int32_t visible =
          std::min(chunk[page].length, positions[row] - chunk[page].position + 1);
      return hn::RebindMask(kFloats, hn::Iota(kIntegers, 0) < hn::Set(kIntegers, visible - token));
    });
  }
}

// Replaces the log-sum-exp of each partial in [first, end) with its normalized merge weight.
void computeMergeWeights(Heads heads, const AttentionPlan& plan, const int32_t* first,
                         const int32_t* end) {
  forEachVector(heads.queries, [&](int64_t head, int64_t count) {
    const auto getLse = [&](const int32_t* partial) {
      return plan.partialLogSumExps + int64_t{*partial} * heads.queries + head;
    };
    Floats maximum = splat(std::numeric_limits<float>::lowest());
    for (const int32_t* partial = first; partial != end; ++partial) {
      maximum = hn::Max(maximum, load(getLse(partial), count));
    }
    Floats total = splat(std::numeric_limits<float>::min());
    for (const int32_t* partial = first; partial != end; ++partial) {
      total += fastExp2(load(getLse(partial), count) - maximum);
    }
    for (const int32_t* partial = first; partial != end; ++partial) {
      store(fastExp2(load(getLse(partial), count) - maximum) / total, getLse(partial), count);
    }
  });
}

void mergeRow(Heads heads, const AttentionPlan& plan, int64_t row, Element* output) {
  const int32_t* first = plan.merges + plan.mergeStarts[row];
  const int32_t* end = plan.merges + plan.mergeStarts[row + 1];
  if (first == end) return;
  computeMergeWeights(heads, plan, first, end);
  for (int64_t head = 0; head < heads.queries; ++head) {
    forEachVector(heads.size, [&](int64_t col, int64_t count) {
      Floats sum = setZero();
      for (const int32_t* partial = first; partial != end; ++partial) {
        const int64_t slot = int64_t{*partial} * heads.queries + head;
        const Floats values = load(plan.partialOutputs + slot * heads.size + col, count);
        sum = hn::MulAdd(values, splat(plan.partialLogSumExps[slot]), sum);
      }
      store(sum, output + head * heads.size + col, count);
    });
  }
}

}  // namespace

void CpuBackend::pagedAttention(Heads heads, Matrix input, const int32_t* positions, KvCache cache,
                                const AttentionPlan& plan, Matrix output) {
  const int64_t itemCount = *plan.itemCount;
  const double readCost =
      heads.keyValues * PageLayout(heads).headWords() * sizeof(Word) * kMemoryByteCost;
  const double rowCost = heads.queries * estimatePageCost(heads);
  int64_t maxRowCount = 0;
  int64_t partialCount = 0;
  double cost = 0;
  for (const AttentionItem* item = plan.items; item != plan.items + itemCount; ++item) {
    maxRowCount = std::max<int64_t>(maxRowCount, item->rowCount);
    partialCount += item->firstPartial == kNoPartial ? 0 : item->rowCount;
    cost += item->runCount * (item->rowCount * rowCost + readCost);
  }

  const QueryScratch scratch(beginOperation(), heads, maxRowCount);
  const int64_t headsPerTask = getKvHeadsPerBlock(heads);
  const int64_t tasksPerItem = heads.keyValues / headsPerTask;
  context_.pool.runTasks(itemCount * tasksPerItem, cost, [&](int64_t task, int thread) {
    const AttentionItem& item = plan.items[task / tasksPerItem];
    QueryBlock block(scratch, thread, heads, input.slice(item.firstRow, item.rowCount),
                     task % tasksPerItem * headsPerTask);
    processItem(block, item, positions + item.firstRow, cache, plan.runs);
    if (item.firstPartial == kNoPartial) {
      block.writeOutput(heads, output.row<Element>(item.firstRow), nullptr);
    } else {
      const int64_t slot = int64_t{item.firstPartial} * heads.queries;
      block.writeOutput(heads, plan.partialOutputs + slot * heads.size,
                        plan.partialLogSumExps + slot);
    }
  });

  if (partialCount == 0) return;
  const double mergeCost = divideUp(partialCount, input.rows) * heads.queryWidth() * kElementCost;
  context_.pool.forEach(input.rows, mergeCost, [&](int64_t row, int) {
    mergeRow(heads, plan, row, output.row<Element>(row));
  });
}

}  // namespace cerl::cpu::CERL_VARIANT
