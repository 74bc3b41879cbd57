// The inputs, device memory and outputs of one kernel probe.
#pragma once

#include "model/kernel_probes.h"
#include "model/parameter_array.h"

namespace cerl {

class ProbeContext {
 public:
  explicit ProbeContext(const Model& model)
      : backend(*model.backend), spec(model.spec), shape(model.shape), dtype(model.dtype) {}

  // Uniform with mean 0 and variance 1.
  float drawValue() {
    constexpr float kHalfWidth = 1.7320508f;
    return kHalfWidth * (static_cast<float>(mixBits(++drawCount_)) * 0x1p-31f - 1);
  }

  template <typename T>
  T* allocate(int64_t count) {
    return buffers_.emplace_back(backend, count * sizeof(T)).template as<T>();
  }

  template <typename T>
  T* upload(const std::vector<T>& values) {
    T* data = allocate<T>(std::ssize(values));
    backend.upload(data, values.data(), values.size() * sizeof(T));
    return data;
  }

  // Uploads generate(0), ..., generate(count - 1).
  auto* uploadList(int32_t count, auto generate) {
    std::vector<decltype(generate(0))> list;
    for (int32_t index = 0; index < count; index++) list.push_back(generate(index));
    return upload(list);
  }

  // Output matrices are random too, which exposes an element that a kernel does not write.
  Matrix createMatrix(Dtype type, int64_t rows, int64_t cols, float deviation = 1, float mean = 0) {
    std::vector<Bfloat16> rounded(rows * cols);
    for (Bfloat16& value : rounded) value = toBfloat16(mean + deviation * drawValue());
    if (type == Dtype::bfloat16) return {upload(rounded), type, rows, cols, cols};
    const std::vector<float> values = convertToFloat32<Bfloat16>(rounded.data(), rows * cols);
    return {upload(values), type, rows, cols, cols};
  }

  Weight createWeight(int64_t outputCount, int64_t inputCount) {
    const float deviation = 1 / std::sqrt(static_cast<float>(inputCount));
    const Weight weight{createMatrix(dtype, outputCount, inputCount, deviation),
                        allocate<char>(backend.getPackedBytes(outputCount, inputCount))};
    backend.pack(weight);
    return weight;
  }

  void record(std::string name, std::vector<float> values) {
    outputs.push_back({std::move(name), Dtype::float32, std::move(values)});
  }

  void record(std::string name, Matrix matrix) {
    const std::vector<char> bytes = downloadValues(backend, matrix.row<char>(0), matrix.bytes());
    const auto convert =
        matrix.dtype == Dtype::float32 ? convertToFloat32<float> : convertToFloat32<Bfloat16>;
    outputs.push_back(
        {std::move(name), matrix.dtype, convert(bytes.data(), matrix.rows * matrix.cols)});
  }

  Backend& backend;
  const ModelSpec& spec;
  const Shape& shape;
  const Dtype dtype;
  const Heads heads = shape.heads;
  const int64_t hiddenSize = shape.hiddenSize;
  std::vector<ProbeOutput> outputs;

 private:
  uint32_t drawCount_ = 0;
  std::vector<Buffer> buffers_;
};

}  // namespace cerl
