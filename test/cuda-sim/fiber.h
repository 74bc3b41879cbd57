// Fibers, with context switches that make no system call.
#pragma once

#include <cstddef>

namespace sim {

// The saved state of a suspended fiber: a __builtin_setjmp buffer.
struct Context {
  void* words[5];
};

// Returns when another fiber switches back to `src`.
void switchContext(Context& src, Context& dst);

// Runs `entry` on `stack` until it first switches to `caller`. `entry` must not return.
void startFiber(Context& caller, void (*entry)(), void* stack, size_t bytes);

}  // namespace sim
