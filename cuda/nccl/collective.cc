// The CUDA `Collective`: NCCL on a separate stream, ordered after the compute stream by an event.
// Untested on GPUs.
#include "model/collective.h"

#include "cuda/cuda_backend.h"
#include "cuda/nccl/communicator.h"
#include "model/mpi.h"

namespace cerl::cuda {
namespace {

// Never destroyed: ncclCommDestroy is collective, and a failed rank must not block on the others.
Communicator& getWorld() {
  static Communicator communicator(mpi::rank(), mpi::ranks(),
                                   [](void* id, int64_t bytes) { mpi::broadcast(id, bytes, 0); });
  return communicator;
}

class NcclCollective final : public Collective {
 public:
  explicit NcclCollective(cudaStream_t compute) : communicator_(getWorld()), compute_(compute) {
    // The highest priority keeps NCCL's blocks from queueing behind those of a GEMM.
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
          "cudaStreamCreateWithPriority");
    transfers_.reset(stream);
  }

  // Transfers are pending only after a failed step. Abort them, or cudaFree would block.
  ~NcclCollective() override {
    if (cudaStreamQuery(transfers_.get()) == cudaErrorNotReady) communicator_.abort();
  }

  void startReduce(float* values, int64_t count, int32_t root) override {
    waitForCompute();
    communicator_.sum(values, count, root, transfers_.get());
  }

  void startBroadcast(void* data, int64_t bytes, int32_t root) override {
    waitForCompute();
    communicator_.broadcast(data, bytes, root, transfers_.get());
  }

  // Blocks the host. With a stream wait, a failed transfer would hang the next download.
  void wait() override { communicator_.wait(transfers_.get()); }

 private:
  // cudaStreamWaitEvent captures the event's current state, so one event can be reused.
  void waitForCompute() {
    check(cudaEventRecord(event_.get(), compute_), "cudaEventRecord");
    check(cudaStreamWaitEvent(transfers_.get(), event_.get(), 0), "cudaStreamWaitEvent");
  }

  Communicator& communicator_;
  cudaStream_t compute_;
  UniqueHandle<cudaStream_t, cudaStreamDestroy> transfers_;
  Event event_ = createEvent();
};

}  // namespace
}  // namespace cerl::cuda

namespace cerl {

std::unique_ptr<Collective> openCollective(Backend& backend) {
  return std::make_unique<cuda::NcclCollective>(static_cast<cuda::CudaBackend&>(backend).stream());
}

}  // namespace cerl
