// Streams, events, graphs, memory and launches, with the limits of the smallest supported GPU and
// the features of compute capability 9.0.
#include <dlfcn.h>

#include <deque>
#include <format>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "stream.h"

struct CUgraph_st {
  std::vector<sim::Operation> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  std::deque<sim::Operation> pending;
  uint64_t finishedCount = 0;
  std::optional<std::string> failure;  // Sticky, like a kernel fault.
  std::optional<CUgraph_st> capture;
  bool captureInvalidated = false;

  uint64_t submittedCount() const { return finishedCount + pending.size(); }
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t position = 0;
};

namespace sim {
namespace {

// A small count, so that each block of a persistent kernel processes several work items.
constexpr int kSmCount = 3;
// The limits of compute capability 8.9.
constexpr size_t kSharedBytesPerSm = 100 << 10;
constexpr size_t kReservedSharedBytes = 1 << 10;
constexpr size_t kDefaultSharedLimit = 48 << 10;
constexpr uint32_t kMaxGridX = 0x7fffffff;
constexpr uint32_t kMaxGridYZ = 0xffff;

// Never destroyed: an engine's thread may still be running when the process exits.
auto& deviceMutex = *new std::mutex;
auto& pinned = *new std::map<const char*, size_t>;
auto& sharedLimits = *new std::map<const void*, size_t>;

thread_local cudaError_t lastError = cudaSuccess;
thread_local std::string lastMessage;
thread_local cudaStream_t capturing = nullptr;

bool isPinned(const void* host, size_t bytes) {
  const char* start = static_cast<const char*>(host);
  auto after = pinned.upper_bound(start);
  if (after == pinned.begin()) return false;
  const auto& [first, size] = *--after;
  return start + bytes <= first + size;
}

cudaError_t invalidateCapture(const std::string& call) {
  capturing->captureInvalidated = true;
  return setLastError(cudaErrorStreamCaptureUnsupported, call + " is not permitted during capture");
}

cudaError_t getStatus(cudaStream_t stream) {
  return stream->failure ? setLastError(cudaErrorLaunchFailure, *stream->failure) : cudaSuccess;
}

cudaError_t runUntil(cudaStream_t stream, uint64_t position) {
  if (stream->finishedCount >= position) return getStatus(stream);
  const DeviceAccess access;
  for (; stream->finishedCount < position; ++stream->finishedCount) {
    try {
      if (!stream->failure) stream->pending.front()();
    } catch (const std::runtime_error& error) {
      stream->failure = error.what();
    }
    stream->pending.pop_front();
  }
  return getStatus(stream);
}

// The kernel's address in its binary, as `nm` prints it.
std::string formatOffset(const void* kernel) {
  Dl_info binary{};
  dladdr(kernel, &binary);
  return std::format("{:016x}",
                     static_cast<const char*>(kernel) - static_cast<const char*>(binary.dli_fbase));
}

}  // namespace

int64_t getSkippedBlockCount(const std::string& kernelId) {
  const char* fault = getenv("CERL_SIM_FAULT");
  return fault && std::string_view(fault).contains(kernelId) ? atoll(fault) : 0;
}

std::unique_lock<std::mutex> lockDevice() {
  return std::unique_lock(deviceMutex);
}

cudaError_t setLastError(cudaError_t error, const std::string& message) {
  lastError = error;
  lastMessage = message;
  return error;
}

bool isCapturing(cudaStream_t stream) {
  return stream && stream->capture;
}

cudaError_t enqueue(cudaStream_t stream, Operation operation) {
  if (!stream) return setLastError(cudaErrorInvalidValue, "the simulator has no default stream");
  if (stream->capture) {
    stream->capture->nodes.push_back(std::move(operation));
  } else {
    stream->pending.push_back(std::move(operation));
  }
  return getStatus(stream);
}

int getPtxVersion() {
  const char* version = getenv("CERL_SIM_PTX_VERSION");
  return version ? atoi(version) : 90;
}

cudaError_t setSharedLimit(const void* kernel, int bytes) {
  const auto lock = lockDevice();
  if (static_cast<size_t>(bytes) > kSharedBytesPerSm - kReservedSharedBytes) {
    return setLastError(cudaErrorInvalidValue, "shared memory exceeds the device limit per block");
  }
  sharedLimits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, Kernel body) {
  const auto lock = lockDevice();
  const Extent grid = config.gridDim;
  const Extent threads = config.blockDim;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.x > kMaxGridX || grid.y > kMaxGridYZ ||
      grid.z > kMaxGridYZ) {
    return setLastError(cudaErrorInvalidConfiguration, "the grid is empty or exceeds the limits");
  }
  if (threads.x == 0 || threads.x > kMaxThreads) {
    return setLastError(cudaErrorInvalidConfiguration, "the block is empty or exceeds the limits");
  }
  if (threads.x % kWarpSize != 0 || threads.y != 1 || threads.z != 1) {
    return setLastError(cudaErrorInvalidConfiguration, "blockDim must be 1D and a multiple of 32");
  }
  const auto limit = sharedLimits.try_emplace(kernel, kDefaultSharedLimit).first;
  if (config.dynamicSmemBytes > limit->second) {
    return setLastError(cudaErrorInvalidValue, "dynamicSmemBytes exceeds the kernel's limit");
  }
  const GridOptions options{.isDependent = config.numAttrs > 0 &&
                                           config.attrs->val.programmaticStreamSerializationAllowed,
                            .skippedBlockCount = getSkippedBlockCount(formatOffset(kernel))};
  return enqueue(config.stream, [config, options, body = std::move(body)] {
    runGrid(body, config.gridDim, config.blockDim.x, config.dynamicSmemBytes, options);
  });
}

}  // namespace sim

using namespace sim;

cudaError_t cudaGetLastError() {
  return std::exchange(lastError, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t) {
  return lastMessage.c_str();
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"CUDA simulator",  {"simulated GPU"},   9, 0, kSmCount,
                 kSharedBytesPerSm, kReservedSharedBytes};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = getFreeDeviceBytes();
  *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaMalloc");
  *data = bytes == 0 ? nullptr : allocateDevice(bytes);
  return *data || bytes == 0 ? cudaSuccess
                             : setLastError(cudaErrorMemoryAllocation, "out of memory");
}

// Does not synchronize, so a pending operation that uses `data` faults.
cudaError_t cudaFree(void* data) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaFree");
  return !data || freeDevice(data) ? cudaSuccess
                                   : setLastError(cudaErrorInvalidValue, "not an allocation");
}

cudaError_t cudaMallocHost(void** host, size_t bytes) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaMallocHost");
  char* memory = new char[bytes];
  pinned[memory] = bytes;
  *host = memory;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* host) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaFreeHost");
  if (!pinned.erase(static_cast<char*>(host)))
    return setLastError(cudaErrorInvalidValue, "not pinned");
  delete[] static_cast<char*>(host);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto lock = lockDevice();
  const void* device = kind == cudaMemcpyHostToDevice ? dst : src;
  const void* host = kind == cudaMemcpyHostToDevice ? src : dst;
  if (!isAllocated(device, bytes) || isDeviceAddress(host)) {
    return setLastError(cudaErrorInvalidValue,
                        "a copy is out of bounds or has the wrong direction");
  }
  // A copy of pageable memory synchronizes the stream.
  const bool isBlocking = !isPinned(host, bytes);
  if (isBlocking && capturing) return invalidateCapture("a copy of pageable memory");
  const cudaError_t status = enqueue(stream, [=] { memcpy(dst, src, bytes); });
  return isBlocking && stream ? runUntil(stream, stream->submittedCount()) : status;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  const auto lock = lockDevice();
  if (!isAllocated(data, bytes)) {
    return setLastError(cudaErrorInvalidValue, "a memset is out of bounds");
  }
  return enqueue(stream, [=] { fillDevice(data, value, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaStreamSynchronize");
  return runUntil(stream, stream->submittedCount());
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaStreamQuery");
  if (stream->pending.empty()) return getStatus(stream);
  runUntil(stream, stream->finishedCount + 1);
  return cudaErrorNotReady;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lockDevice();
  *event = {stream, stream->submittedCount()};
  return getStatus(stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaEventSynchronize");
  return event->stream ? runUntil(event->stream, event->position) : cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const auto lock = lockDevice();
  if (capturing) return setLastError(cudaErrorIllegalState, "this thread is already capturing");
  stream->capture.emplace();
  stream->captureInvalidated = false;
  capturing = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = lockDevice();
  if (capturing != stream)
    return setLastError(cudaErrorIllegalState, "the stream is not capturing");
  *graph = stream->captureInvalidated ? nullptr : new CUgraph_st(*stream->capture);
  stream->capture.reset();
  capturing = nullptr;
  return *graph ? cudaSuccess
                : setLastError(cudaErrorStreamCaptureInvalidated, "capture was invalidated");
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto lock = lockDevice();
  if (capturing) return invalidateCapture("cudaGraphLaunch");
  return enqueue(stream, [nodes = executable->nodes] {
    for (const Operation& node : nodes) node();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
