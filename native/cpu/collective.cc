// The CPU `Collective`. MPI calls block, so they run sequentially on background threads.
#include "model/collective.h"

#include <future>

#include "model/mpi.h"

namespace cerl {
namespace {

class MpiCollective final : public Collective {
 public:
  void startReduce(float* values, int64_t count, int32_t root) override {
    enqueue([=] { mpi::sum(values, count, root); });
  }

  void startBroadcast(void* data, int64_t bytes, int32_t root) override {
    enqueue([=] { mpi::broadcast(data, bytes, root); });
  }

  void wait() override {
    if (lastTransfer_.valid()) lastTransfer_.get();
  }

 private:
  void enqueue(std::function<void()> transfer) {
    lastTransfer_ =
        std::async(std::launch::async, [transfer, previous = std::move(lastTransfer_)]() mutable {
          if (previous.valid()) previous.get();
          transfer();
        });
  }

  std::future<void> lastTransfer_;  // The destructor blocks until the transfer completes.
};

}  // namespace

std::unique_ptr<Collective> openCollective(Backend&) {
  return std::make_unique<MpiCollective>();
}

}  // namespace cerl
