// Mock of NCCL's error reporting that transfers no data. Poll number FAILING_POLL reports an error.
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kRemoteError = 6;

struct UniqueId {
  char internal[128];
};

int pollCount = 0;

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId*) {
  return 0;
}

int ncclCommInitRank(void** communicator, int, UniqueId, int) {
  *communicator = &pollCount;
  return 0;
}

int ncclReduce(const void*, void*, size_t, int, int, int, void*, void*) {
  puts("sum");
  return 0;
}

int ncclCommGetAsyncError(void*, int* status) {
  *status = ++pollCount == atoi(getenv("FAILING_POLL")) ? kRemoteError : 0;
  return 0;
}

int ncclCommAbort(void*) {
  puts("abort");
  return 0;
}

const char* ncclGetErrorString(int) {
  return "remote error";
}
}
