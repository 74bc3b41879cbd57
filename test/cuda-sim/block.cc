#include "block.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "device_memory.h"
#include "fiber.h"

namespace sim {
namespace {

// Not a power of two, so that the stack tops map to different host cache sets.
constexpr size_t kStackBytes = (128 << 10) + 320;
constexpr size_t kCopyBytes = 16;
constexpr std::align_val_t kSharedAlignment{128};

// Selects the execution order of blocks, warps and lanes from CERL_SIM_ORDER.
class Scheduler {
 public:
  Scheduler() {
    const char* setting = getenv("CERL_SIM_ORDER");
    const std::string name = setting ? setting : "random:1";
    const std::string randomPrefix = "random:";
    if (name.starts_with(randomPrefix)) {
      generator_.seed(std::stoul(name.substr(randomPrefix.size())));
    } else if (name == "forward" || name == "backward") {
      kind_ = name == "forward" ? Kind::forward : Kind::backward;
    } else {
      throw std::runtime_error("CERL_SIM_ORDER is " + name +
                               "; expected forward, backward or random:SEED");
    }
  }

  std::vector<int64_t> permute(int64_t count) {
    std::vector<int64_t> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (kind_ == Kind::backward) std::ranges::reverse(indices);
    if (kind_ == Kind::random) std::ranges::shuffle(indices, generator_);
    return indices;
  }

  // Returns an index in [0, count).
  size_t pickIndex(size_t count) {
    if (kind_ == Kind::random) return generator_() % count;
    return kind_ == Kind::forward ? 0 : count - 1;
  }

  // Returns the number of steps that a warp runs before it is preempted.
  int drawBurstLength() {
    constexpr int kMaxBurstLog2 = 12;
    return 1 << generator_() % kMaxBurstLog2;
  }

 private:
  enum class Kind { forward, backward, random };

  Kind kind_ = Kind::random;
  std::minstd_rand generator_;
};

enum class State { notStarted, finished, atWarpStep, atBarrier, faulted };

struct Copy {
  void* dst;
  const void* src;  // Null for zero fill.
};

struct Thread {
  Context context;
  State state;
  Location location;
  WarpInstruction instruction;
  void* operands;
  std::vector<Copy> copies;
  bool hasWaited;
};

struct Block {
  Thread threads[kMaxThreads] = {};
  std::unique_ptr<char[]> stacks{new char[kMaxThreads * kStackBytes]};
  Context schedulerContext;
  Thread* running = nullptr;
  const Kernel* kernel = nullptr;
  char* shared = nullptr;
  size_t sharedBytes = 0;
  bool isDependent = false;
  bool hasAnyThreadWaited = false;
  const char* faultReason = nullptr;
  Scheduler scheduler;
  const char* skipLocation = getenv("CERL_SIM_SKIP");
};

// Never destroyed: an engine's thread may still be running when the process exits.
Block* block = nullptr;

std::string formatLocation(Location location) {
  return std::string(location.file_name()) + ":" + std::to_string(location.line());
}

bool isSkipped(Location location) {
  return block->skipLocation &&
         formatLocation(location).ends_with(std::string("/") + block->skipLocation);
}

bool isSameLocation(const Thread& left, const Thread& right) {
  return left.state == right.state && (left.state == State::finished ||
                                       (left.location.line() == right.location.line() &&
                                        left.location.file_name() == right.location.file_name()));
}

void yieldThread(State state) {
  block->running->state = state;
  switchContext(block->running->context, block->schedulerContext);
}

// An exception cannot cross a fiber boundary, so the scheduler throws `reason`.
void raiseFault(const char* reason) {
  block->faultReason = reason;
  yieldThread(State::faulted);
}

void runThread() {
  for (;;) {
    block->running->hasWaited = false;
    (*block->kernel)();
    if (!block->running->copies.empty())
      raiseFault("a thread ended with cp.async copies in flight");
    yieldThread(State::finished);
  }
}

[[noreturn]] void abortBlock(const std::string& reason) {
  for (Thread& thread : block->threads) thread = {};
  throw std::runtime_error(reason + " (block " + std::to_string(blockIdx.x) + ")");
}

void resumeThread(int index) {
  Thread& thread = block->threads[index];
  block->running = &thread;
  threadIdx = Extent(index, 0, 0);
  if (thread.state == State::notStarted) {
    char* stack = block->stacks.get() + index * kStackBytes;
    ASAN_UNPOISON_MEMORY_REGION(stack, kStackBytes);
    startFiber(block->schedulerContext, runThread, stack, kStackBytes);
  } else {
    switchContext(block->schedulerContext, thread.context);
  }
  if (thread.state == State::faulted) abortBlock(block->faultReason);
}

// Runs a warp to its next warp instruction or barrier. Returns whether it is still runnable.
bool stepWarp(int warp, const std::vector<int64_t>& laneOrder) {
  for (const int64_t lane : laneOrder) resumeThread(warp * kWarpSize + static_cast<int>(lane));
  const Thread* threads = block->threads + warp * kWarpSize;
  Lanes lanes;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (!isSameLocation(threads[lane], threads[0])) {
      const Thread& waiting = threads[0].state == State::finished ? threads[lane] : threads[0];
      abortBlock("only some lanes of a warp reached " + formatLocation(waiting.location));
    }
    lanes.operands[lane] = threads[lane].operands;
  }
  if (threads[0].state != State::atWarpStep) return false;
  threads[0].instruction(lanes);
  return true;
}

// Runs every warp to the next barrier. Returns false if the block has finished.
bool runPhase(int warpCount, const std::vector<int64_t>& laneOrder) {
  std::vector<int> active(warpCount);
  std::iota(active.begin(), active.end(), 0);
  while (!active.empty()) {
    const size_t index = block->scheduler.pickIndex(active.size());
    bool isRunnable = true;
    for (int steps = block->scheduler.drawBurstLength(); isRunnable && steps > 0; --steps) {
      isRunnable = stepWarp(active[index], laneOrder);
    }
    if (!isRunnable) active.erase(active.begin() + index);
  }
  const Thread* threads = block->threads;
  for (int warp = 1; warp < warpCount; ++warp) {
    const Thread& peer = threads[warp * kWarpSize];
    if (isSameLocation(peer, threads[0])) continue;
    const Thread& waiting = threads[0].state == State::finished ? peer : threads[0];
    abortBlock("only some warps of a block reached " + formatLocation(waiting.location));
  }
  return threads[0].state == State::atBarrier;
}

struct SharedDeleter {
  void operator()(char* bytes) const { operator delete(bytes, kSharedAlignment); }
};

}  // namespace

void runGrid(const Kernel& kernel, Extent grid, int threads, size_t sharedBytes,
             GridOptions options) {
  if (!block) block = new Block;
  const std::unique_ptr<char, SharedDeleter> shared(
      static_cast<char*>(operator new(sharedBytes, kSharedAlignment)));
  block->kernel = &kernel;
  block->shared = shared.get();
  block->sharedBytes = sharedBytes;
  block->isDependent = options.isDependent;
  block->hasAnyThreadWaited = options.skippedBlockCount > 0;
  gridDim = grid;
  blockDim = Extent(threads);
  const std::vector<int64_t> laneOrder = block->scheduler.permute(kWarpSize);
  for (const int64_t index : block->scheduler.permute(int64_t{grid.x} * grid.y * grid.z)) {
    if (index < options.skippedBlockCount) continue;
    blockIdx = Extent(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    memset(shared.get(), kPoisonByte, sharedBytes);
    while (runPhase(threads / kWarpSize, laneOrder)) continue;
  }
  if (options.isDependent && !block->hasAnyThreadWaited) {
    throw std::runtime_error("a dependent kernel ended without waiting for the previous one");
  }
}

void waitForPreviousKernel() {
  block->running->hasWaited = block->hasAnyThreadWaited = true;
}

void checkOrderedAccess(const void* address) {
  if (block->isDependent && !block->running->hasWaited && isDeviceAddress(address)) {
    raiseFault("a dependent kernel accessed global memory before waiting for the previous one");
  }
}

void runWarpInstruction(Location location, void* operands, WarpInstruction instruction) {
  block->running->location = location;
  block->running->operands = operands;
  block->running->instruction = instruction;
  yieldThread(State::atWarpStep);
}

void checkFullMask(uint32_t mask) {
  if (mask != ~0U) raiseFault("the simulator supports only the full warp mask");
}

void waitAtBarrier(Location location) {
  if (isSkipped(location)) return;
  block->running->location = location;
  yieldThread(State::atBarrier);
}

void* getShared(size_t bytes) {
  if (bytes > block->sharedBytes)
    raiseFault("a kernel uses more shared memory than dynamicSmemBytes");
  return block->shared;
}

void startCopy(void* dst, const void* src, bool isValid) {
  checkAccess(Space::shared, dst, kCopyBytes);
  if (isValid) checkAccess(Space::global, src, kCopyBytes);
  memset(dst, kPoisonByte, kCopyBytes);
  block->running->copies.push_back({dst, isValid ? src : nullptr});
}

void finishCopies(Location location) {
  if (isSkipped(location)) return;
  for (const Copy& copy : block->running->copies) {
    if (copy.src) {
      memcpy(copy.dst, copy.src, kCopyBytes);
    } else {
      memset(copy.dst, 0, kCopyBytes);
    }
  }
  block->running->copies.clear();
}

void checkAccess(Space space, const void* address, size_t bytes) {
  const auto addressBits = reinterpret_cast<uintptr_t>(address);
  if (addressBits & (bytes - 1)) raiseFault("misaligned address");
  const uintptr_t offset = addressBits - reinterpret_cast<uintptr_t>(block->shared);
  const bool isShared = offset < block->sharedBytes && offset + bytes <= block->sharedBytes;
  if (isShared ? space == Space::global : space == Space::shared || !isDeviceAddress(address)) {
    raiseFault(space == Space::shared ? "an address is outside the block's shared memory"
                                      : "an address is outside device memory");
  }
}

}  // namespace sim
