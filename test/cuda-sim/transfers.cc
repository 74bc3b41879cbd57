// Runs two iterations of a reduction and a wait that needs several polls, and prints each event.
#include <cstdio>

#include "cuda/nccl/communicator.h"
#include "stream.h"

int main() {
  constexpr int kOperations = 3;
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cerl::cuda::Communicator communicator(0, 1, [](void*, int64_t) {});
  for (int iteration = 0; iteration < 2; ++iteration) {
    try {
      communicator.sum(nullptr, 0, 0, stream);
      for (int index = 0; index < kOperations; ++index) sim::enqueue(stream, [] { puts("work"); });
      communicator.wait(stream);
      puts("done");
    } catch (const std::exception& error) {
      puts(error.what());
    }
  }
}
