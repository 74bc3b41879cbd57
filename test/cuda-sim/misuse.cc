// Test programs that each violate one rule, and valid counterparts. `misuse NAME` prints "accepted"
// or the simulator's error message.
#include <cstdio>
#include <map>

#include "cuda/reduce.cuh"

namespace {

using namespace cerl::cuda;

constexpr int kBytes = 1024;
constexpr int kTwoWarps = 2 * kWarpSize;

cudaStream_t stream = nullptr;
char* device = nullptr;
alignas(16) char host[kBytes];

void runKernel(void (*kernel)(char*), LaunchConfig grid = {1, kWarpSize}, char* data = device) {
  launch(stream, "misuse", kernel, grid, data);
  check(cudaStreamSynchronize(stream), "misuse");
}

void runDependent(void (*kernel)(char*)) {
  launch({stream, /*isDependent=*/true}, "misuse", kernel, {1, kWarpSize}, device);
  check(cudaStreamSynchronize(stream), "misuse");
}

void doNothing(char*) {}

void storeZeros(char* data) {
  storeWords(data, Words<4>{});
}

void waitAndStore(char* data) {
  beginDependentKernel();
  storeZeros(data);
}

void storeToShared(char*) {
  storeZeros(&getShared<char>() + sizeof(Words<4>));
}

void syncInOneWarp(char*) {
  if (getWarp() == 0) __syncthreads();
}

void shuffleInOneLane(char*) {
  if (getLane() == 0) __shfl_xor_sync(kFullMask, 1, 1);
}

void exitWithPendingCopy(char* data) {
  copyAsync(&getShared<Words<4>>(), data, true);
}

// Stores the contents of shared memory before and after the wait.
void observeCopy(char* data) {
  if (threadIdx.x != 0) return;
  Words<4>& shared = getShared<Words<4>>();
  shared = {1, 1, 1, 1};
  copyAsync(&shared, data, true);
  const uint32_t beforeWait = shared.data[0];
  waitForCopies();
  storeWords(data, Words<2>{beforeWait, shared.data[0]});
}

// Stores into the allocation's 256-byte alignment padding, which only ASan guards.
void storeInPadding() {
  check(cudaMalloc(reinterpret_cast<void**>(&device), sizeof(Words<4>)), "misuse");
  runKernel(storeZeros, {1, kWarpSize}, device + sizeof(Words<4>));
}

void printCopyTiming() {
  check(cudaMemsetAsync(device, 0, kBytes, stream), "misuse");
  runKernel(observeCopy, {1, kWarpSize, sizeof(Words<4>)});
  uint32_t observed[2];
  check(cudaMemcpyAsync(observed, device, sizeof observed, cudaMemcpyDeviceToHost, stream),
        "misuse");
  printf("%x then %x, ", observed[0], observed[1]);
}

void reusePinned() {
  void* pinned = nullptr;
  check(cudaMallocHost(&pinned, 1), "misuse");
  *static_cast<char*>(pinned) = 'a';
  check(cudaMemcpyAsync(device, pinned, 1, cudaMemcpyHostToDevice, stream), "misuse");
  *static_cast<char*>(pinned) = 'b';
  check(cudaMemcpyAsync(host, device, 1, cudaMemcpyDeviceToHost, stream), "misuse");
  printf("%c, ", host[0]);
}

void launchWithoutOptIn() {
  const cudaLaunchConfig_t config{dim3(1), dim3(kWarpSize), (48 << 10) + 1, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, doNothing, device), "misuse");
}

void beginCapture() {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "misuse");
}

void allocateInCapture() {
  beginCapture();
  void* data = nullptr;
  check(cudaMalloc(&data, kBytes), "misuse");
}

void waitInCapture() {
  beginCapture();
  check(cudaStreamSynchronize(stream), "misuse");
}

struct Gemm {
  cudaDataType rightType = CUDA_R_32F;
  int leadingDim = 4;
  bool captured = false;
  bool workspaceFirst = false;

  void operator()() const {
    cublasHandle_t blas = nullptr;
    check(cublasCreate(&blas), "misuse");
    if (workspaceFirst) check(cublasSetWorkspace(blas, device, kBytes), "misuse");
    check(cublasSetStream(blas, stream), "misuse");
    if (!workspaceFirst) check(cublasSetWorkspace(blas, device, kBytes), "misuse");
    if (captured) beginCapture();
    const float scale = 1;
    check(cublasGemmEx(blas, CUBLAS_OP_N, CUBLAS_OP_N, 4, 4, 4, &scale, device, CUDA_R_32F,
                       leadingDim, device, rightType, 4, &scale, device, CUDA_R_32F, 4,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "misuse");
  }
};

const std::map<std::string, std::function<void()>> kPrograms = {
    {"store", [] { runKernel(storeZeros, {1, kWarpSize}, device + kBytes - 16); }},
    {"store-misaligned", [] { runKernel(storeZeros, {1, kWarpSize}, device + 8); }},
    {"store-past-end", [] { runKernel(storeZeros, {1, kWarpSize}, device + kBytes); }},
    {"store-in-padding", storeInPadding},
    {"store-to-host", [] { runKernel([](char*) { storeZeros(host); }); }},
    {"host-argument", [] { runKernel(doNothing, {1, kWarpSize}, host); }},
    {"host-reads-device", [] { printf("%d", *device); }},
    {"shared", [] { runKernel(storeToShared, {1, kWarpSize, 32}); }},
    {"shared-past-end", [] { runKernel(storeToShared, {1, kWarpSize, 16}); }},
    {"shared-too-small",
     [] { runKernel([](char*) { getShared<char[kBytes]>(); }, {1, kWarpSize, kBytes - 1}); }},
    {"shared-without-opt-in", launchWithoutOptIn},
    {"shared-past-limit", [] { runKernel(doNothing, {1, kWarpSize, 100 << 10}); }},
    {"ldmatrix-from-global", [] { runKernel([](char* data) { loadMatrices(data); }); }},
    {"grid-empty", [] { runKernel(doNothing, {0, kWarpSize}); }},
    {"grid-past-limit", [] { runKernel(doNothing, {1, kWarpSize, 0, 1 << 16}); }},
    {"block-past-limit", [] { runKernel(doNothing, {1, 2 * kMaxThreads}); }},
    {"barrier-divergent", [] { runKernel(syncInOneWarp, {1, kTwoWarps}); }},
    {"shuffle-divergent", [] { runKernel(shuffleInOneLane); }},
    {"copy-pending", [] { runKernel(exitWithPendingCopy, {1, kWarpSize, sizeof(Words<4>)}); }},
    {"dependent", [] { runDependent(waitAndStore); }},
    {"dependent-stores-early", [] { runDependent(storeZeros); }},
    {"dependent-never-waits", [] { runDependent(doNothing); }},
    {"copy-late", printCopyTiming},
    {"pinned-reused", reusePinned},
    {"capture-allocates", allocateInCapture},
    {"capture-waits", waitInCapture},
    {"gemm", Gemm{.captured = true}},
    {"gemm-mixed-types", Gemm{.rightType = CUDA_R_16BF}},
    {"gemm-short-stride", Gemm{.leadingDim = 3}},
    {"gemm-past-end", Gemm{.leadingDim = kBytes}},
    {"gemm-workspace-reset", Gemm{.captured = true, .workspaceFirst = true}},
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 2 || !kPrograms.contains(arguments[1])) return EXIT_FAILURE;
  try {
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "misuse");
    check(cudaMalloc(reinterpret_cast<void**>(&device), kBytes), "misuse");
    kPrograms.at(arguments[1])();
    puts("accepted");
  } catch (const std::runtime_error& error) {
    puts(error.what());
  }
}
