// Has more live values than its launch bounds allow registers.
constexpr int kValues = 64;

__global__ void __launch_bounds__(1024, 2) spillKernel(volatile float* data) {
  float values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < kValues; ++i) data[i] = values[kValues - 1 - i];
}
