// Device description, and validation of the model shape against the compiled kernels.
#include <algorithm>
#include <format>
#include <stdexcept>

#include "cuda/cuda_backend.h"

namespace cerl::cuda {
namespace {

// With one item per block, a single extra item would cause a second, almost empty wave.
constexpr int kItemsPerAttentionBlock = 2;
constexpr int kWidthMultiple = 8;

void checkSize(bool isSupported, const char* name, int32_t value, const std::string& expected) {
  if (isSupported) return;
  throw std::invalid_argument(
      std::format("The CUDA back end has no kernel for {} {}: expected {}. Use --device cpu.", name,
                  value, expected));
}

void checkShape(const BackendOptions& options) {
  const int32_t headDim = options.heads.size;
  checkSize(std::ranges::contains(HeadDims::list(), headDim), "head_dim", headDim,
            std::format("one of {:n}", HeadDims::list()));
  checkSize(options.heads.group() <= kAttentionTile, "query heads per KV head",
            options.heads.group(), "at most " + std::to_string(kAttentionTile));
  const std::string multiple = "a multiple of " + std::to_string(kWidthMultiple);
  checkSize(options.hiddenSize % kWidthMultiple == 0 && options.hiddenSize <= kMaxHiddenSize,
            "hidden_size", options.hiddenSize,
            multiple + " up to " + std::to_string(kMaxHiddenSize));
  checkSize(options.intermediateSize % kWidthMultiple == 0, "intermediate_size",
            options.intermediateSize, multiple);
}

std::string describeVersions(const cudaDeviceProp& device) {
  int major = 0;
  int minor = 0;
  check(cublasGetProperty(MAJOR_VERSION, &major), "cublasGetProperty");
  check(cublasGetProperty(MINOR_VERSION, &minor), "cublasGetProperty");
  return std::format("compute capability {}.{}, CUDA {}.{}, cuBLAS {}.{}", device.major,
                     device.minor, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, major, minor);
}

std::string formatUuid(const cudaDeviceProp& device) {
  std::string text;
  for (const unsigned char byte : device.uuid.bytes) text += std::format("{:02x}", byte);
  return text;
}

std::vector<KernelVariant> describeVariants() {
  std::vector<KernelVariant> variants;
  for (const auto& [field, name, values, workloads] : declareVariants()) {
    variants.push_back({name, values, Variants{}.*field, workloads});
  }
  return variants;
}

}  // namespace
}  // namespace cerl::cuda

namespace cerl {

DeviceInfo describeDevice() {
  const cudaDeviceProp device = cuda::findDevice();
  size_t freeBytes = 0;
  size_t totalBytes = 0;
  cuda::check(cudaMemGetInfo(&freeBytes, &totalBytes), "cudaMemGetInfo");
  return {.name = device.name,
          .details = cuda::describeVersions(device),
          .totalBytes = static_cast<int64_t>(totalBytes),
          .freeBytes = static_cast<int64_t>(freeBytes),
          .fastBfloat16 = true,
          .attentionTile = cuda::kAttentionTile,
          .attentionWorkers =
              cuda::countAttentionBlocks(device, cuda::Variants{}) * cuda::kItemsPerAttentionBlock,
          .uuid = cuda::formatUuid(device),
          .variants = cuda::describeVariants()};
}

std::unique_ptr<Backend> openBackend(const BackendOptions& options) {
  const cudaDeviceProp device = cuda::findDevice();
  cuda::checkShape(options);
  return std::make_unique<cuda::CudaBackend>(device, options.dtype);
}

}  // namespace cerl
