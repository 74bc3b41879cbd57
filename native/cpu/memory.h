// Virtual memory allocation, and scratch buffers for operations.
#pragma once

#include <memory>
#include <vector>

#include "model/numbers.h"

namespace cerl::cpu {

constexpr int64_t kCacheLine = 64;

struct MemorySize {
  int64_t totalBytes;
  int64_t freeBytes;
};

// Applies the limits of the process's cgroup and all its ancestors; libuv reads only the leaf's.
MemorySize readMemorySize();

// Zero-filled, and committed on first access. Throws std::bad_alloc.
void* mapMemory(int64_t bytes);
void unmapMemory(void* data, int64_t bytes) noexcept;

// Temporary buffers, retained between operations to avoid reallocation.
class Scratch {
 public:
  // Cache-line aligned, uninitialized, and valid until `reset`.
  template <typename T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocateBytes(count * sizeof(T)));
  }

  void reset() { usedCount_ = 0; }

 private:
  struct Unmapper {
    int64_t bytes;
    void operator()(void* data) const;
  };

  void* allocateBytes(int64_t bytes);

  std::vector<std::unique_ptr<void, Unmapper>> buffers_;
  size_t usedCount_ = 0;
};

}  // namespace cerl::cpu
