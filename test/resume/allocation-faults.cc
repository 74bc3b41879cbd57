// Preloaded into Node.js, fails one allocation of the cerl addon and tracks its live allocations.
// Tests control it through its Node-API exports.
#include <dlfcn.h>
#include <link.h>
#include <node_api.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>

namespace {

constexpr size_t kMaxBlockCount = 1 << 16;

std::atomic<int64_t> allocationCount = 0;
std::atomic<int64_t> failureIndex = -1;
std::atomic<int64_t> mappedBytes = 0;
// A plain array, since a container would allocate.
std::mutex blocksMutex;
void* blocks[kMaxBlockCount];
size_t blockCount = 0;

bool isAddon(void* caller) {
  dl_find_object object;
  return _dl_find_object(caller, &object) == 0 &&
         strstr(object.dlfo_link_map->l_name, "/cerl.node");
}

bool shouldFail() {
  return allocationCount++ == failureIndex;
}

void* allocateBlock(size_t bytes, void* caller) {
  const bool isTracked = isAddon(caller);
  void* block = isTracked && shouldFail() ? nullptr : malloc(bytes);
  if (!block) throw std::bad_alloc();
  if (!isTracked) return block;
  const std::lock_guard lock(blocksMutex);
  if (blockCount == kMaxBlockCount) abort();
  return blocks[blockCount++] = block;
}

void releaseBlock(void* block) {
  std::unique_lock lock(blocksMutex);
  for (size_t index = blockCount; index-- > 0;) {
    if (blocks[index] != block) continue;
    blocks[index] = blocks[--blockCount];
    break;
  }
  lock.unlock();
  free(block);
}

napi_value createNumber(napi_env env, int64_t value) {
  napi_value result;
  napi_create_int64(env, value, &result);
  return result;
}

// Sets the index of the allocation that fails. Resets the counter and returns its previous value.
napi_value setFailureIndex(napi_env env, napi_callback_info call) {
  size_t count = 1;
  napi_value argument;
  int64_t index;
  napi_get_cb_info(env, call, &count, &argument, nullptr, nullptr);
  napi_get_value_int64(env, argument, &index);
  failureIndex = index;
  return createNumber(env, allocationCount.exchange(0));
}

napi_value getLiveMemory(napi_env env, napi_callback_info) {
  napi_value result;
  napi_create_object(env, &result);
  napi_set_named_property(env, result, "blocks", createNumber(env, blockCount));
  napi_set_named_property(env, result, "mappedBytes", createNumber(env, mappedBytes));
  return result;
}

}  // namespace

void* operator new(size_t bytes) {
  return allocateBlock(bytes, __builtin_return_address(0));
}

void operator delete(void* block) noexcept {
  releaseBlock(block);
}

extern "C" void* mmap(void* address, size_t bytes, int protection, int flags, int file,
                      off_t offset) {
  const bool isTracked = isAddon(__builtin_return_address(0));
  if (isTracked && shouldFail()) {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  if (isTracked) mappedBytes += bytes;
  return reinterpret_cast<void*>(
      syscall(SYS_mmap, address, bytes, protection, flags, file, offset));
}

extern "C" int munmap(void* address, size_t bytes) {
  if (isAddon(__builtin_return_address(0))) mappedBytes -= bytes;
  return syscall(SYS_munmap, address, bytes);
}

NAPI_MODULE_INIT() {
  const napi_property_descriptor methods[] = {
      {.utf8name = "setFailureIndex", .method = setFailureIndex},
      {.utf8name = "getLiveMemory", .method = getLiveMemory}};
  napi_define_properties(env, exports, 2, methods);
  return exports;
}
