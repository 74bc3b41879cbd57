// Replaces the CPU back end's mmap allocator, whose bounds AddressSanitizer cannot check.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

constexpr size_t kAlignment = 4096;

// cerl::cpu::mapMemory and unmapMemory, by the linker's --wrap.
extern "C" void* __wrap__ZN4cerl3cpu9mapMemoryEl(int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kAlignment, bytes) != 0) throw std::bad_alloc();
  return memset(data, 0, bytes);
}

extern "C" void __wrap__ZN4cerl3cpu11unmapMemoryEPvl(void* data, int64_t) {
  free(data);
}
