#include "fiber.h"

#include <ucontext.h>

#include <cstdlib>

namespace sim {
namespace {

// __builtin_longjmp must not be in the same function as its __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump(Context& dst) {
  __builtin_longjmp(dst.words, 1);
}

}  // namespace

void switchContext(Context& src, Context& dst) {
  if (__builtin_setjmp(src.words) == 0) jump(dst);
}

// ucontext enters a new stack portably, but makes a system call per switch, so it is used once.
void startFiber(Context& caller, void (*entry)(), void* stack, size_t bytes) {
  ucontext_t context;
  if (getcontext(&context) != 0) abort();
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = bytes;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
  if (__builtin_setjmp(caller.words) != 0) return;
  setcontext(&context);
  abort();
}

}  // namespace sim
