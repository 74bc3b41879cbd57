// cublasGemmEx: C = alpha op(A) op(B) + beta C, all column-major, with op(A) m x k and op(B) k x n.
#include <cublas_v2.h>

#include <algorithm>
#include <vector>

#include "model/numbers.h"
#include "stream.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  bool hasWorkspace = false;
};

namespace {

constexpr size_t kWorkspaceAlignment = 256;

// op(X), which is rows x columns.
struct Operand {
  const void* data;
  cudaDataType type;
  int64_t leadingDim;
  cublasOperation_t operation;
  int64_t rows;
  int64_t columns;

  int64_t getElementSize() const { return type == CUDA_R_32F ? 4 : 2; }

  bool isInBounds() const {
    const int64_t storedRows = operation == CUBLAS_OP_N ? rows : columns;
    const int64_t storedColumns = operation == CUBLAS_OP_N ? columns : rows;
    const int64_t elements = (storedColumns - 1) * leadingDim + storedRows;
    return leadingDim >= storedRows && reinterpret_cast<uintptr_t>(data) % getElementSize() == 0 &&
           sim::isAllocated(data, elements * getElementSize());
  }

  float getElement(int64_t row, int64_t column) const {
    const int64_t index =
        operation == CUBLAS_OP_N ? row + column * leadingDim : column + row * leadingDim;
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
    return cerl::toFloat(static_cast<const cerl::Bfloat16*>(data)[index]);
  }
};

// The operands were bounds-checked against the allocations, so ASan is disabled for speed.
[[gnu::no_sanitize_address]] void addScaled(float* sums, const float* column, float factor,
                                            int64_t count) {
  for (int64_t row = 0; row < count; ++row) sums[row] += column[row] * factor;
}

void computeGemm(float alpha, Operand a, Operand b, float beta, Operand c) {
  std::vector<float> left(a.rows * a.columns);
  for (int64_t step = 0; step < a.columns; ++step) {
    for (int64_t row = 0; row < a.rows; ++row) left[step * a.rows + row] = a.getElement(row, step);
  }
  std::vector<float> sums(c.rows);
  for (int64_t column = sim::getSkippedBlockCount("cublas"); column < c.columns; ++column) {
    std::ranges::fill(sums, 0.0f);
    for (int64_t step = 0; step < a.columns; ++step) {
      addScaled(sums.data(), &left[step * a.rows], b.getElement(step, column), a.rows);
    }
    for (int64_t row = 0; row < c.rows; ++row) {
      // If beta is 0, C may be uninitialized.
      const float value = alpha * sums[row] + (beta == 0 ? 0 : beta * c.getElement(row, column));
      void* dst = const_cast<void*>(c.data);
      if (c.type == CUDA_R_32F) {
        static_cast<float*>(dst)[row + column * c.leadingDim] = value;
      } else {
        static_cast<cerl::Bfloat16*>(dst)[row + column * c.leadingDim] = cerl::toBfloat16(value);
      }
    }
  }
}

cublasStatus_t reportError(cublasStatus_t status, const char* message) {
  sim::setLastError(cudaErrorInvalidValue, message);
  return status;
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t) {
  return cudaGetErrorString(cudaErrorInvalidValue);
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION ? CUDART_VERSION / 1000 : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

// Also resets the workspace to the default pool, as cuBLAS does.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  *handle = {stream, false};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  const auto lock = sim::lockDevice();
  if (reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment != 0 ||
      !sim::isAllocated(workspace, bytes)) {
    return reportError(CUBLAS_STATUS_INVALID_VALUE, "the workspace is not aligned device memory");
  }
  handle->hasWorkspace = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType aType, int lda, const void* b,
                            cudaDataType bType, int ldb, const void* beta, void* c,
                            cudaDataType cType, int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  const auto lock = sim::lockDevice();
  // CUBLAS_COMPUTE_32F supports float32 to float32, and bfloat16 to float32 or bfloat16.
  if (aType != bType || (aType == CUDA_R_32F && cType != CUDA_R_32F)) {
    return reportError(CUBLAS_STATUS_NOT_SUPPORTED, "unsupported combination of operand types");
  }
  const Operand left{a, aType, lda, transa, m, k};
  const Operand right{b, bType, ldb, transb, k, n};
  const Operand product{c, cType, ldc, CUBLAS_OP_N, m, n};
  if (m <= 0 || n <= 0 || k <= 0 || !left.isInBounds() || !right.isInBounds() ||
      !product.isInBounds()) {
    return reportError(CUBLAS_STATUS_INVALID_VALUE, "an operand exceeds its stride or allocation");
  }
  if (sim::isCapturing(handle->stream) && !handle->hasWorkspace) {
    return reportError(CUBLAS_STATUS_EXECUTION_FAILED, "cuBLAS would allocate during capture");
  }
  const float alphaValue = *static_cast<const float*>(alpha);
  const float betaValue = *static_cast<const float*>(beta);
  const cudaError_t status = sim::enqueue(
      handle->stream, [=] { computeGemm(alphaValue, left, right, betaValue, product); });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
