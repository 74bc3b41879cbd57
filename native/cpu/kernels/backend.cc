#include "cpu/kernels/backend.h"

#include "cpu/kernels/pages.h"
#include "cpu/variants.h"

namespace cerl::cpu::CERL_VARIANT {

void CpuBackend::zero(void* data, int64_t bytes) {
  constexpr int64_t kChunkBytes = 64 * 1024;
  context_.pool.runTasks(
      divideUp(bytes, kChunkBytes), bytes * kMemoryByteCost, [&](int64_t chunk, int) {
        const int64_t first = chunk * kChunkBytes;
        memset(static_cast<char*>(data) + first, 0, std::min(kChunkBytes, bytes - first));
      });
}

int64_t CpuBackend::pageBytes(Heads heads) const {
  return heads.keyValues * PageLayout(heads).headWords() * sizeof(Word);
}

std::unique_ptr<Backend> createBackend(const BackendOptions& options) {
  return std::make_unique<CpuBackend>(options.threads);
}

}  // namespace cerl::cpu::CERL_VARIANT
