// Device memory is mapped PROT_NONE except while a device operation runs. A host access, or an
// access to the guard page after an allocation, raises SIGSEGV.
#pragma once

#include <cstddef>

namespace sim {

// Host pages are committed only when written.
constexpr size_t kDeviceBytes = size_t{8} << 30;
// Fills uninitialized memory. It reads as NaN in float32 and bfloat16.
constexpr int kPoisonByte = 0xff;

// Returns null if out of memory.
void* allocateDevice(size_t bytes);
// Returns whether `data` was an allocation.
bool freeDevice(void* data);
size_t getFreeDeviceBytes();
void fillDevice(void* data, int value, size_t bytes);

// Whether `address` is in the device address space, allocated or not.
bool isDeviceAddress(const void* address);
// Whether the range is within a single allocation.
bool isAllocated(const void* data, size_t bytes);

// Scope guard that makes device memory readable and writable.
struct DeviceAccess {
  DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  ~DeviceAccess();
};

}  // namespace sim
