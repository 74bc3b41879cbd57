// The three GEMMs of a linear layer. K is split into slices whose panels fit in the cache.
#include "cpu/kernels/backend.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/tile.h"

namespace cerl::cpu::CERL_VARIANT {
namespace {

constexpr int64_t kMaxSliceSteps = 512;
constexpr int64_t kStepsPerPackTask = 8;
// Rows of a weight gradient whose left operand is packed at once.
constexpr int64_t kBlockRows = 2048;
constexpr int64_t kGroupRows = 16;
// A row block of the left operand stays in the L2 cache across all panels.
constexpr int64_t kLeftBlockBytes = 384 * 1024;
constexpr int64_t kMaxBlockRows = 256;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kStepBytes = kTileColumns * sizeof(Word);
constexpr int kLinesPerStep = (kStepBytes + kCacheLine - 1) / kCacheLine;

// output = left * right + addend
struct GemmArguments {
  LeftOperand left;     // The first kGroupRows rows.
  int64_t groupStride;  // Words between consecutive row groups of `left`.
  const Word* right;    // [panels, steps, kTileColumns]
  int64_t steps;
  Matrix addend;  // Optional; same shape as `output`, and may alias it. Compute dtype or float32.
  Matrix output;  // Compute dtype or float32.
};

// Each tile of a panel prefetches a part of the next panel, to overlap loads with arithmetic.
struct PrefetchCursor {
  const char* next;
  int64_t bytesPerStep;
};

template <int kRows, int kVectors, int kFetches>
[[gnu::noinline]] void multiplyTile(const GemmArguments& gemm, LeftOperand left, const Word* right,
                                    int64_t firstRow, int64_t firstColumn, PrefetchCursor cursor) {
  const int64_t stride = gemm.output.stride;
  const int64_t offset = firstRow * stride + firstColumn;
  // Calls body(values) with a pointer to the tile's first element, typed by `matrix.dtype`.
  const auto visitTile = [&](const Matrix& matrix, const auto& body) CERL_INLINE_LAMBDA {
    if (kPackFactor == 1 || matrix.dtype == Dtype::float32) {
      body(static_cast<float*>(matrix.data) + offset);
    } else {
      body(static_cast<Element*>(matrix.data) + offset);
    }
  };
  Tile<kRows, kVectors> tile;
  // Prefetch the output too: a store miss stalls the next tile as long as a load miss.
  visitTile(gemm.addend ? gemm.addend : gemm.output, [&](auto* first) CERL_INLINE_LAMBDA {
    tile.forEach([&](int row, int vector, Floats&) CERL_INLINE_LAMBDA {
      __builtin_prefetch(first + row * stride + vector * kLanes);
    });
  });

  for (const Word* end = right + gemm.steps * kTileColumns; right != end; right += kTileColumns) {
    CERL_UNROLL
    for (int line = 0; line < kFetches; ++line) {
      prefetch(cursor.next + line * kCacheLine);
    }
    cursor.next += cursor.bytesPerStep;
    tile.addStep(left, [&](int vector) { return right + vector * kLanes; });
  }

  const int64_t lastCount = gemm.output.cols - firstColumn - (kVectors - 1) * kLanes;
  const auto getLaneCount = [&](int vector) { return vector < kVectors - 1 ? kLanes : lastCount; };
  if (gemm.addend) {
    visitTile(gemm.addend, [&](const auto* addend) CERL_INLINE_LAMBDA {
      tile.forEach([&](int row, int vector, Floats& sum) CERL_INLINE_LAMBDA {
        sum += load(addend + row * stride + vector * kLanes, getLaneCount(vector));
      });
    });
  }
  visitTile(gemm.output, [&](auto* output) CERL_INLINE_LAMBDA {
    tile.forEach([&](int row, int vector, Floats& sum) CERL_INLINE_LAMBDA {
      store(sum, output + row * stride + vector * kLanes, getLaneCount(vector));
    });
  });
}

void multiplyPanel(const GemmArguments& gemm, int64_t firstRow, int64_t rowCount, int64_t panel) {
  const int64_t firstColumn = panel * kTileColumns;
  const int64_t vectorCount = divideUp(gemm.output.cols - firstColumn, kLanes);
  const Word* right = gemm.right + panel * gemm.steps * kTileColumns;
  const int64_t tileCount = rowCount / kGroupRows * divideUp(kGroupRows, kTileRows) +
                            divideUp(rowCount % kGroupRows, kTileRows);
  PrefetchCursor cursor{reinterpret_cast<const char*>(right) + gemm.steps * kStepBytes,
                        divideUp(kStepBytes, tileCount)};

  for (int64_t row = firstRow, end = firstRow + rowCount; row < end;) {
    const int64_t height = getTileHeight(std::min(end - row, kGroupRows - row % kGroupRows));
    LeftOperand left = gemm.left.offsetRows(row % kGroupRows);
    left.data += row / kGroupRows * gemm.groupStride;
    dispatchTileShape(height, vectorCount, [&]<int kRows, int kVectors>() {
      constexpr int kMaxFetches = kVectors == kTileVectors ? kLinesPerStep : 1;
      const auto kernel = cursor.bytesPerStep > kCacheLine
                              ? multiplyTile<kRows, kVectors, kMaxFetches>
                              : multiplyTile<kRows, kVectors, 1>;
      kernel(gemm, left, right, row, firstColumn, cursor);
    });
    cursor.next += cursor.bytesPerStep * gemm.steps;
    row += height;
  }
}

void runGemm(ThreadPool& pool, const GemmArguments& gemm) {
  const int64_t rowCount = gemm.output.rows;
  const int64_t panelCount = divideUp(gemm.output.cols, kTileColumns);
  const int64_t rowBytes = gemm.steps * sizeof(Word);
  const int64_t cachedRows = std::clamp(kLeftBlockBytes / rowBytes, kGroupRows, kMaxBlockRows);
  const int64_t minBlockCount = std::max(
      divideUp(rowCount, cachedRows), divideUp(kTasksPerThread * pool.threadCount(), panelCount));
  const int64_t blockRows = roundUp(divideUp(rowCount, minBlockCount), kGroupRows);

  const double columnCost =
      rowCount * gemm.steps * kPackFactor * kMultiplyCost + rowBytes * kMemoryByteCost;
  const int64_t taskCount = divideUp(rowCount, blockRows) * panelCount;
  pool.runTasks(taskCount, columnCost * gemm.output.cols, [&](int64_t task, int) {
    const int64_t first = task / panelCount * blockRows;
    multiplyPanel(gemm, first, std::min(blockRows, rowCount - first), task % panelCount);
  });
}

// A word-aligned range of the K dimension.
struct Slice {
  int64_t first;
  int64_t count;

  int64_t firstStep() const { return first / kPackFactor; }
  int64_t steps() const { return divideUp(count, kPackFactor); }
};

int64_t getSliceLength(int64_t depth) {
  const int64_t sliceCount = divideUp(depth, kMaxSliceSteps * kPackFactor);
  return roundUp(divideUp(depth, sliceCount), kCacheLine / sizeof(Element));
}

template <typename Body>
void forEachSlice(int64_t depth, const Body& body) {
  const int64_t length = getSliceLength(depth);
  for (int64_t first = 0; first < depth; first += length) {
    body(Slice{first, std::min(length, depth - first)});
  }
}

SubMatrix sliceRows(Matrix matrix, Slice slice) {
  return {matrix.row<Element>(slice.first), matrix.stride, slice.count, matrix.cols};
}

// Fills `dst` as [ceil(src.cols / width), steps, width].
void packPanels(ThreadPool& pool, SubMatrix src, int64_t width, Word* dst) {
  const int64_t steps = divideUp(src.rows, kPackFactor);
  const double cost = kStepsPerPackTask * kPackFactor * src.cols * kElementCost;
  pool.forEach(divideUp(steps, kStepsPerPackTask), cost, [&](int64_t task, int) {
    const int64_t step = task * kStepsPerPackTask;
    const int64_t row = step * kPackFactor;
    for (int64_t col = 0; col < src.cols; col += width) {
      const SubMatrix part{src.data + row * src.stride + col, src.stride, src.rows - row,
                           src.cols - col};
      packKMajor(part, std::min(kStepsPerPackTask, steps - step), width,
                 dst + col * steps + step * width);
    }
  });
}

Word* allocatePanels(Context& context, int64_t depth, int64_t cols) {
  const int64_t width = roundUp(cols, std::max(kTileColumns, kGroupRows));
  return context.scratch.allocate<Word>(getSliceLength(depth) / kPackFactor * width);
}

// Copies rows of odd length, to zero-pad their last word.
LeftOperand padToWords(Context& context, Matrix matrix) {
  const int64_t steps = divideUp(matrix.cols, kPackFactor);
  if (matrix.cols % kPackFactor == 0) return {asWords(matrix.row<Element>(0)), steps, 1};
  Word* words = context.scratch.allocate<Word>(matrix.rows * steps);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    words[(row + 1) * steps - 1] = 0;
    memcpy(words + row * steps, matrix.row<Element>(row), matrix.cols * sizeof(Element));
  }
  return {words, steps, 1};
}

// output (+)= input * right, where getPanels(slice) returns that K slice of the right operand.
template <typename Panels>
void multiplyRows(Context& context, Matrix input, Matrix output, bool accumulate,
                  const Panels& getPanels) {
  const LeftOperand left = padToWords(context, input);
  Matrix sums = output;
  if (output.dtype != Dtype::float32 && getSliceLength(input.cols) < input.cols) {
    sums.dtype = Dtype::float32;
    sums.data = context.scratch.allocate<float>(output.rows * output.stride);
  }
  const Matrix start = accumulate ? output : Matrix{};
  forEachSlice(input.cols, [&](Slice slice) {
    runGemm(context.pool, {.left = {left.data + slice.firstStep(), left.rowStride, 1},
                           .groupStride = kGroupRows * left.rowStride,
                           .right = getPanels(slice),
                           .steps = slice.steps(),
                           .addend = slice.first == 0 ? start : sums,
                           .output = slice.first + slice.count == input.cols ? output : sums});
  });
}

// A packed weight is [slices, panels, steps, kTileColumns].
Word* getPackedSlice(const Weight& weight, Slice slice) {
  const int64_t stepWords = roundUp(weight.values.rows, kTileColumns);
  return static_cast<Word*>(weight.packed) + slice.firstStep() * stepWords;
}

}  // namespace

int64_t CpuBackend::getPackedBytes(int64_t outputs, int64_t inputs) {
  return roundUp(outputs, kTileColumns) * divideUp(inputs, kPackFactor) * sizeof(Word);
}

void CpuBackend::pack(const Weight& weight) {
  const Matrix values = weight.values;
  const double cost = kTileColumns * values.cols * kExponentialCost;
  context_.pool.forEach(divideUp(values.rows, kTileColumns), cost, [&](int64_t panel, int) {
    const int64_t row = panel * kTileColumns;
    forEachSlice(values.cols, [&](Slice slice) {
      const SubMatrix part{values.row<Element>(row) + slice.first, values.stride,
                           std::min(kTileColumns, values.rows - row), slice.count};
      packTransposed(part, kTileColumns, getPackedSlice(weight, slice) + row * slice.steps());
    });
  });
}

void CpuBackend::linear(Matrix input, const Weight& weight, Matrix output, bool accumulate) {
  multiplyRows(beginOperation(), input, output, accumulate,
               [&](Slice slice) { return getPackedSlice(weight, slice); });
}

void CpuBackend::linearBackward(Matrix outputGradient, const Weight& weight, Matrix inputGradient,
                                bool accumulate) {
  Context& context = beginOperation();
  Word* panels = allocatePanels(context, weight.values.rows, weight.values.cols);
  multiplyRows(context, outputGradient, inputGradient, accumulate, [&](Slice slice) {
    packPanels(context.pool, sliceRows(weight.values, slice), kTileColumns, panels);
    return panels;
  });
}

void CpuBackend::linearWeightGradient(Matrix outputGradient, Matrix input, Matrix weightGradient) {
  Context& context = beginOperation();
  Word* panels = allocatePanels(context, input.rows, input.cols);
  Word* groups = allocatePanels(context, input.rows, std::min(kBlockRows, weightGradient.rows));
  forEachSlice(input.rows, [&](Slice slice) {
    packPanels(context.pool, sliceRows(input, slice), kTileColumns, panels);
    for (int64_t first = 0; first < weightGradient.rows; first += kBlockRows) {
      const Matrix block =
          weightGradient.slice(first, std::min(kBlockRows, weightGradient.rows - first));
      SubMatrix columns = sliceRows(outputGradient, slice);
      columns.data += first;
      columns.cols = block.rows;
      packPanels(context.pool, columns, kGroupRows, groups);
      runGemm(context.pool, {.left = {groups, 1, kGroupRows},
                             .groupStride = kGroupRows * slice.steps(),
                             .right = panels,
                             .steps = slice.steps(),
                             .addend = block,
                             .output = block});
    }
  });
}

}  // namespace cerl::cpu::CERL_VARIANT
