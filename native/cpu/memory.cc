#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <new>
#include <optional>
#include <string>

namespace cerl::cpu {
namespace {

constexpr int64_t kKibibyte = 1024;
constexpr int64_t kHugePage = 2 * kKibibyte * kKibibyte;

// Parses the integer after the line prefix `name`, or the first token if `name` is empty.
std::optional<int64_t> readNumber(const std::filesystem::path& path, const std::string& name = "") {
  std::ifstream file(path);
  for (std::string word; !name.empty() && file >> word && word != name;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  int64_t number;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupFiles {
  const char* root;
  const char* controller;  // Marker in /proc/self/cgroup.
  const char* limit;
  const char* usage;
  const char* cachePrefix;  // Key prefix in memory.stat.
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"/sys/fs/cgroup", "::/", "memory.max", "memory.current", ""},
    {"/sys/fs/cgroup/memory", ":memory:/", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_"},
};

void applyLimit(const CgroupFiles& files, const std::filesystem::path& directory,
                MemorySize& size) {
  const std::optional<int64_t> limit = readNumber(directory / files.limit);
  if (!limit) return;
  int64_t usedBytes = readNumber(directory / files.usage).value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    usedBytes -= readNumber(directory / "memory.stat", files.cachePrefix + cache).value_or(0);
  }
  size.totalBytes = std::min(size.totalBytes, *limit);
  size.freeBytes = std::min(size.freeBytes, *limit - std::clamp<int64_t>(usedBytes, 0, *limit));
}

int64_t getMappedBytes(int64_t bytes) {
  return roundUp(std::max<int64_t>(bytes, 1), bytes < kHugePage ? getpagesize() : kHugePage);
}

}  // namespace

MemorySize readMemorySize() {
  const int64_t totalBytes = int64_t{sysconf(_SC_PHYS_PAGES)} * getpagesize();
  const std::optional<int64_t> availableKib = readNumber("/proc/meminfo", "MemAvailable:");
  MemorySize size{totalBytes, availableKib ? *availableKib * kKibibyte : totalBytes};

  std::ifstream cgroups("/proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    for (const CgroupFiles& files : kCgroupVersions) {
      const size_t start = line.find(files.controller);
      if (start == std::string::npos) continue;
      std::filesystem::path directory = files.root;
      applyLimit(files, directory, size);
      const std::filesystem::path cgroup = line.substr(start + strlen(files.controller));
      for (const auto& part : cgroup) applyLimit(files, directory /= part, size);
    }
  }
  return size;
}

void* mapMemory(int64_t bytes) {
  const int64_t size = getMappedBytes(bytes);
  const int64_t padding = size < kHugePage ? 0 : kHugePage;
  void* mapped =
      mmap(nullptr, size + padding, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  if (padding == 0) return mapped;

  // Huge pages require an aligned address range.
  const int64_t address = reinterpret_cast<intptr_t>(mapped);
  const int64_t leadingBytes = roundUp(address, kHugePage) - address;
  char* data = static_cast<char*>(mapped) + leadingBytes;
  if (leadingBytes > 0) munmap(mapped, leadingBytes);
  munmap(data + size, padding - leadingBytes);
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  return data;
}

void unmapMemory(void* data, int64_t bytes) noexcept {
  if (data) munmap(data, getMappedBytes(bytes));
}

// Not inline: the fuzzer's --wrap replaces `unmapMemory` only in other translation units, and the
// matching `mapMemory` call is in this one.
void Scratch::Unmapper::operator()(void* data) const {
  unmapMemory(data, bytes);
}

void* Scratch::allocateBytes(int64_t bytes) {
  if (usedCount_ == buffers_.size()) buffers_.emplace_back();
  auto& buffer = buffers_[usedCount_++];
  if (buffer.get_deleter().bytes < bytes) {
    const int64_t capacity = std::max({bytes, 2 * buffer.get_deleter().bytes, kHugePage});
    buffer = {mapMemory(capacity), Unmapper{capacity}};
  }
  return buffer.get();
}

}  // namespace cerl::cpu
