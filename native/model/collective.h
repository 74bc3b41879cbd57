// Collectives on device memory: MPI between CPUs, NCCL between GPUs.
//
// All ranks start the same transfers in the same order. A transfer is ordered after the preceding
// back-end operations and overlaps later ones, which must not access its memory until `wait`.
#pragma once

#include "model/backend.h"

namespace cerl {

class Collective {
 public:
  virtual ~Collective() = default;

  // Reduces `values` by summation into rank `owner`.
  virtual void startReduce(float* values, int64_t count, int32_t owner) = 0;
  virtual void startBroadcast(void* data, int64_t bytes, int32_t owner) = 0;
  // Orders all later back-end operations after every started transfer.
  virtual void wait() = 0;
};

// Each addon links one definition. Collective: all ranks must call it.
std::unique_ptr<Collective> openCollective(Backend& backend);

}  // namespace cerl
