// A CUPTI injection library. When CUDA_INJECTION64_PATH names it, every kernel, copy and memset of
// the process, inside CUDA graphs too, becomes a line "start_ns end_ns block_count name" in the
// file that CERL_KERNEL_TRACE names.
#include <cupti.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

namespace {

constexpr size_t kBufferBytes = 32 << 20;
constexpr size_t kBufferAlignment = 64;

FILE* traceFile = nullptr;

void CUPTIAPI allocateBuffer(uint8_t** buffer, size_t* size, size_t* maxRecordCount) {
  *buffer = static_cast<uint8_t*>(aligned_alloc(kBufferAlignment, kBufferBytes));
  *size = *buffer ? kBufferBytes : 0;
  *maxRecordCount = 0;
}

template <typename Record>
void writeRecord(const Record* record, int64_t blockCount, const char* name) {
  fprintf(traceFile, "%" PRIu64 " %" PRIu64 " %" PRId64 " %.150s\n", record->start, record->end,
          blockCount, name);
}

void CUPTIAPI writeBuffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t validBytes) {
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer, validBytes, &record) == CUPTI_SUCCESS;) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      // CUDA 13.0's record. Later versions append fields to it.
      const auto* kernel = reinterpret_cast<CUpti_ActivityKernel10*>(record);
      writeRecord(kernel, int64_t{kernel->gridX} * kernel->gridY * kernel->gridZ, kernel->name);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      writeRecord(reinterpret_cast<CUpti_ActivityMemcpy6*>(record), 0, "memcpy");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      writeRecord(reinterpret_cast<CUpti_ActivityMemset4*>(record), 0, "memset");
    }
  }
  fflush(traceFile);
  free(buffer);
}

}  // namespace

// The driver calls this during its initialization. Returns 0 on failure.
extern "C" [[gnu::visibility("default")]] int InitializeInjection() {
  const char* filePath = getenv("CERL_KERNEL_TRACE");
  traceFile = filePath ? fopen(filePath, "w") : nullptr;
  if (!traceFile || cuptiActivityRegisterCallbacks(allocateBuffer, writeBuffer) != CUPTI_SUCCESS) {
    return 0;
  }
  for (const auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                          CUPTI_ACTIVITY_KIND_MEMSET}) {
    if (cuptiActivityEnable(kind) != CUPTI_SUCCESS) return 0;
  }
  atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
