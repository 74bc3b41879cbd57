// Open MPI communication in host memory. All ranks make the same calls in the same order, from one
// thread at a time. Open MPI aborts the job when a call fails.
#pragma once

#include <cstdint>
#include <vector>

namespace cerl::mpi {

// Call once per process, first. Throws installation instructions if Open MPI is missing.
void start();
void finish();
// Terminates all ranks. Callable from any thread.
void abort(int exitCode);

int32_t rank();
int32_t ranks();

// Returns each rank's `message`, in rank order.
std::vector<std::vector<uint8_t>> allGather(const std::vector<uint8_t>& message);
// Reduces `values` by summation into rank `owner`.
void sum(float* values, int64_t count, int32_t owner);
void broadcast(void* data, int64_t bytes, int32_t owner);
// Point-to-point: only the sending and the receiving rank participate.
void send(const std::vector<float>& values, int32_t receiver);
void receive(float* values, int64_t count, int32_t sender);

}  // namespace cerl::mpi
