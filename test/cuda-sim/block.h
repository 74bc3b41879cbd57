// Runs a grid one block at a time, with one fiber per thread.
//
// A thread runs until a barrier or a warp-level instruction. CERL_SIM_ORDER sets the schedule:
// `forward` and `backward` run each warp to its next barrier, and `random:SEED` interleaves the
// warps. CERL_SIM_SKIP=FILE:LINE disables the barrier or cp.async wait at that line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>
#include <string>

namespace sim {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;

using Location = std::source_location;
using Kernel = std::function<void()>;

struct Extent {
  constexpr Extent(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}

  uint32_t x;
  uint32_t y;
  uint32_t z;
};

inline Extent threadIdx;
inline Extent blockIdx;
inline Extent blockDim;
inline Extent gridDim;

struct GridOptions {
  bool isDependent;           // Launched with programmatic stream serialization.
  int64_t skippedBlockCount;  // Fault injection: the number of leading blocks to skip.
};

// Throws std::runtime_error if the kernel violates a rule. Only one grid may run at a time.
void runGrid(const Kernel& kernel, Extent grid, int threads, size_t sharedBytes,
             GridOptions options);

// The remaining declarations are called from kernel threads.

// Each lane's operands of one instruction.
struct Lanes {
  void* operands[kWarpSize];

  template <typename T>
  T& get(int lane) const {
    return *static_cast<T*>(operands[lane]);
  }
};

using WarpInstruction = void (*)(const Lanes&);

// Waits for all lanes of the warp to reach `location`, then runs `instruction` once.
void runWarpInstruction(Location location, void* operands, WarpInstruction instruction);
void checkFullMask(uint32_t mask);
void waitAtBarrier(Location location);

void* getShared(size_t bytes);

// cp.async. `dst` is poisoned immediately and written at the wait, because hardware may write it at
// any time in between.
void startCopy(void* dst, const void* src, bool isValid);
void finishCopies(Location location);

void waitForPreviousKernel();
// Rejects a dependent's access to global memory before its thread has waited.
void checkOrderedAccess(const void* address);

enum class Space { global, shared, any };

// Rejects an `address` that is outside `space` or not aligned to `bytes`, a power of two.
void checkAccess(Space space, const void* address, size_t bytes);

}  // namespace sim
