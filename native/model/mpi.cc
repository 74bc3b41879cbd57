#include "model/mpi.h"

#include <chrono>
#include <limits>
#include <thread>

#include "model/check.h"
#include "model/library.h"

namespace cerl::mpi {
namespace {

// The ABI of Open MPI's mpi.h, in which a handle is the address of an object in the library.
using Handle = void*;
constexpr int kThreadSerialized = 2;
void* const kInPlace = reinterpret_cast<void*>(1);
constexpr Handle kIgnoreStatus = nullptr;

constexpr int kTag = 0;
// MPI counts are 32-bit, and MPI_Reduce allocates a temporary buffer of the message's size.
constexpr int64_t kChunkElements = 1 << 24;

const Library& getLibrary() {
  static const Library library(
      "libmpi.so.40",
      "Multiple ranks require Open MPI 4 or 5. Install it (on Debian or Ubuntu, `apt install "
      "openmpi-bin`), or add its lib directory to LD_LIBRARY_PATH.");
  return library;
}

// A typed pointer to an MPI function. A call throws if it returns an error code.
template <typename... Parameters>
struct Function {
  const char* name;
  int (*pointer)(Parameters...) = getLibrary().findSymbol<int(Parameters...)>(name);

  void operator()(Parameters... arguments) const {
    const int status = pointer(arguments...);
    if (status != 0)
      throw std::runtime_error(name + (" failed with code " + std::to_string(status)));
  }
};

struct Api {
  Function<int*, char***, int, int*> initThread{"MPI_Init_thread"};
  Function<int*> initialized{"MPI_Initialized"};
  Function<> finalize{"MPI_Finalize"};
  Function<Handle, int> abort{"MPI_Abort"};
  Function<Handle, int*> commRank{"MPI_Comm_rank"};
  Function<Handle, int*> commSize{"MPI_Comm_size"};
  Function<Handle, Handle*> ibarrier{"MPI_Ibarrier"};
  Function<Handle*, int*, void*> test{"MPI_Test"};
  Function<const void*, int, Handle, void*, int, Handle, Handle> allgather{"MPI_Allgather"};
  Function<const void*, int, Handle, void*, const int*, const int*, Handle, Handle> allgatherv{
      "MPI_Allgatherv"};
  Function<const void*, void*, int, Handle, Handle, int, Handle> reduce{"MPI_Reduce"};
  Function<void*, int, Handle, int, Handle> bcast{"MPI_Bcast"};
  Function<const void*, int, Handle, int, int, Handle> send{"MPI_Send"};
  Function<void*, int, Handle, int, int, Handle, void*> recv{"MPI_Recv"};
  Handle commWorld = getLibrary().findSymbol("ompi_mpi_comm_world");
  Handle byteType = getLibrary().findSymbol("ompi_mpi_byte");
  Handle floatType = getLibrary().findSymbol("ompi_mpi_float");
  Handle sumOp = getLibrary().findSymbol("ompi_mpi_op_sum");
};

const Api& getApi() {
  static const Api api;
  return api;
}

Handle getWorld() {
  int isInitialized = 0;
  getApi().initialized(&isInitialized);
  check(isInitialized, "MPI is not initialized: call NativeRanks.start first");
  return getApi().commWorld;
}

int narrowCount(int64_t count) {
  checkRange(count, 0, std::numeric_limits<int>::max(), "the MPI element count");
  return static_cast<int>(count);
}

// Blocking MPI calls busy-wait, possibly for minutes. Poll MPI_Ibarrier with a backoff of up to 1
// ms before each collective.
void waitAtBarrier() {
  using namespace std::chrono_literals;
  Handle request = nullptr;
  getApi().ibarrier(getWorld(), &request);
  for (auto backoff = 1us;; backoff = std::min(backoff + 5us, 1000us)) {
    int isComplete = 0;
    getApi().test(&request, &isComplete, kIgnoreStatus);
    if (isComplete) return;
    std::this_thread::sleep_for(backoff);
  }
}

}  // namespace

void start() {
  int provided = 0;
  getApi().initThread(nullptr, nullptr, kThreadSerialized, &provided);
  check(provided >= kThreadSerialized, "Open MPI must be built with MPI_THREAD_SERIALIZED support");
}

void finish() {
  waitAtBarrier();
  getApi().finalize();
}

void abort(int exitCode) {
  getApi().abort(getWorld(), exitCode);
}

int32_t rank() {
  int rank = 0;
  getApi().commRank(getWorld(), &rank);
  return rank;
}

int32_t ranks() {
  int ranks = 0;
  getApi().commSize(getWorld(), &ranks);
  return ranks;
}

std::vector<std::vector<uint8_t>> allGather(const std::vector<uint8_t>& message) {
  const Api& api = getApi();
  const int length = narrowCount(std::ssize(message));
  std::vector<int> lengths(ranks());
  waitAtBarrier();
  api.allgather(&length, sizeof(int), api.byteType, lengths.data(), sizeof(int), api.byteType,
                getWorld());
  std::vector<int> starts = {0};
  for (const int64_t byteCount : lengths) starts.push_back(narrowCount(starts.back() + byteCount));
  std::vector<uint8_t> bytes(starts.back());
  api.allgatherv(message.data(), length, api.byteType, bytes.data(), lengths.data(), starts.data(),
                 api.byteType, getWorld());

  std::vector<std::vector<uint8_t>> messages;
  for (size_t rank = 0; rank < lengths.size(); rank++) {
    messages.emplace_back(bytes.begin() + starts[rank], bytes.begin() + starts[rank + 1]);
  }
  return messages;
}

void sum(float* values, int64_t count, int32_t owner) {
  const bool isOwner = owner == rank();
  waitAtBarrier();
  for (int64_t first = 0; first < count; first += kChunkElements) {
    void* chunk = values + first;
    getApi().reduce(isOwner ? kInPlace : chunk, isOwner ? chunk : nullptr,
                    narrowCount(std::min(kChunkElements, count - first)), getApi().floatType,
                    getApi().sumOp, owner, getWorld());
  }
}

void broadcast(void* data, int64_t bytes, int32_t owner) {
  waitAtBarrier();
  for (int64_t first = 0; first < bytes; first += kChunkElements) {
    const int count = narrowCount(std::min(kChunkElements, bytes - first));
    getApi().bcast(static_cast<char*>(data) + first, count, getApi().byteType, owner, getWorld());
  }
}

void send(const std::vector<float>& values, int32_t receiver) {
  getApi().send(values.data(), narrowCount(std::ssize(values)), getApi().floatType, receiver, kTag,
                getWorld());
}

void receive(float* values, int64_t count, int32_t sender) {
  getApi().recv(values, narrowCount(count), getApi().floatType, sender, kTag, getWorld(),
                kIgnoreStatus);
}

}  // namespace cerl::mpi
