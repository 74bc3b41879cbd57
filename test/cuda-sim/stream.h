// State shared by the runtime and cuBLAS mocks.
#pragma once

#include <cuda_runtime.h>

#include <mutex>

namespace sim {

// Throws std::runtime_error for errors that hardware would report at the next synchronization.
using Operation = std::function<void()>;

// Must be held by every call that accesses a stream or device memory.
std::unique_lock<std::mutex> lockDevice();

// Defers `operation` until the host synchronizes, the latest time at which hardware could run it.
cudaError_t enqueue(cudaStream_t stream, Operation operation);
bool isCapturing(cudaStream_t stream);
// CERL_SIM_FAULT=COUNT:ID,ID... injects a fault: those kernels skip their first COUNT blocks. An ID
// is a kernel's address as `nm` prints it, or "cublas", whose blocks are the output's columns.
int64_t getSkippedBlockCount(const std::string& kernelId);
// Records this thread's last error.
cudaError_t setLastError(cudaError_t error, const std::string& message);

}  // namespace sim
