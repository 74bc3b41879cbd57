#include "device_memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "model/numbers.h"

namespace sim {
namespace {

using cerl::roundUp;

constexpr size_t kAddressBytes = 4 * kDeviceBytes;
constexpr size_t kAlignment = 256;
// Poisoning more would commit host pages for all of a large pool.
constexpr size_t kMaxPoisonBytes = 1 << 20;

// The data is placed as close to the end of its pages as kAlignment allows.
struct Allocation {
  char* pages;
  size_t pageBytes;
  size_t bytes;
};

const size_t kPageBytes = sysconf(_SC_PAGESIZE);
char* baseAddress = nullptr;
// Never destroyed: an engine's thread may still be running when the process exits.
auto& allocations = *new std::map<const char*, Allocation>;
std::atomic<size_t> usedBytes = 0;

void checkSyscall(bool succeeded, const char* call) {
  if (succeeded) return;
  perror(call);
  abort();
}

void setProtection(const Allocation& allocation, bool isAccessible) {
  const int protection = isAccessible ? PROT_READ | PROT_WRITE : PROT_NONE;
  checkSyscall(mprotect(allocation.pages, allocation.pageBytes, protection) == 0, "mprotect");
}

void discardPages(void* pages, size_t bytes) {
  checkSyscall(madvise(pages, bytes, MADV_DONTNEED) == 0, "madvise");
}

// First-fit search that leaves a guard page on each side.
char* findFreeRange(size_t bytes) {
  if (!baseAddress) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* mapped = mmap(nullptr, kAddressBytes, PROT_NONE, flags, -1, 0);
    checkSyscall(mapped != MAP_FAILED, "mmap");
    baseAddress = static_cast<char*>(mapped);
  }
  char* candidate = baseAddress + kPageBytes;
  for (const auto& [data, allocation] : allocations) {
    if (candidate + bytes < allocation.pages) break;
    candidate = allocation.pages + allocation.pageBytes + kPageBytes;
  }
  return candidate + bytes < baseAddress + kAddressBytes ? candidate : nullptr;
}

}  // namespace

void* allocateDevice(size_t bytes) {
  if (bytes > getFreeDeviceBytes()) return nullptr;
  const size_t pageBytes = roundUp(bytes, kPageBytes);
  const Allocation allocation{findFreeRange(pageBytes), pageBytes, bytes};
  if (!allocation.pages) return nullptr;
  char* end = allocation.pages + pageBytes;
  char* data = end - roundUp(bytes, kAlignment);
  setProtection(allocation, true);
  memset(data, kPoisonByte, std::min(bytes, kMaxPoisonBytes));
  setProtection(allocation, false);
  ASAN_POISON_MEMORY_REGION(allocation.pages, data - allocation.pages);
  ASAN_POISON_MEMORY_REGION(data + bytes, end - (data + bytes));
  allocations[data] = allocation;
  usedBytes += bytes;
  return data;
}

bool freeDevice(void* data) {
  const auto entry = allocations.find(static_cast<char*>(data));
  if (entry == allocations.end()) return false;
  const Allocation allocation = entry->second;
  ASAN_UNPOISON_MEMORY_REGION(allocation.pages, kPageBytes);
  ASAN_UNPOISON_MEMORY_REGION(allocation.pages + allocation.pageBytes - kPageBytes, kPageBytes);
  discardPages(allocation.pages, allocation.pageBytes);
  usedBytes -= allocation.bytes;
  allocations.erase(entry);
  return true;
}

size_t getFreeDeviceBytes() {
  return kDeviceBytes - usedBytes;
}

void fillDevice(void* data, int value, size_t bytes) {
  if (value != 0 || bytes < kMaxPoisonBytes) {
    memset(data, value, bytes);
    return;
  }
  char* start = static_cast<char*>(data);
  const size_t head = -reinterpret_cast<uintptr_t>(start) % kPageBytes;
  const size_t middle = (bytes - head) / kPageBytes * kPageBytes;
  memset(start, 0, head);
  discardPages(start + head, middle);
  memset(start + head + middle, 0, bytes - head - middle);
}

bool isDeviceAddress(const void* address) {
  const auto offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(baseAddress);
  return baseAddress && offset < kAddressBytes;
}

bool isAllocated(const void* data, size_t bytes) {
  const char* start = static_cast<const char*>(data);
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) return false;
  const auto& [first, allocation] = *--after;
  return start + bytes <= first + allocation.bytes;
}

DeviceAccess::DeviceAccess() {
  for (const auto& [data, allocation] : allocations) setProtection(allocation, true);
}

DeviceAccess::~DeviceAccess() {
  for (const auto& [data, allocation] : allocations) setProtection(allocation, false);
}

}  // namespace sim
