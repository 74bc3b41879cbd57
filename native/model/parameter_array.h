// A flat array with one element per parameter, in device or host memory.
#pragma once

#include <span>

#include "model/memory.h"

namespace cerl {

// The dtypes of checkpoint files.
enum class StoredType { float32, bfloat16, float16 };

inline int64_t getElementBytes(StoredType type) {
  return type == StoredType::float32 ? sizeof(float) : sizeof(uint16_t);
}

template <typename Stored>
std::vector<float> convertToFloat32(const void* data, int64_t count) {
  const Stored* values = static_cast<const Stored*>(data);
  std::vector<float> result(count);
  for (int64_t index = 0; index < count; index++) result[index] = toFloat(values[index]);
  return result;
}

// `elementCount` is 0 for an unused array.
struct ArraySpec {
  int64_t elementCount = 0;
  Dtype dtype = Dtype::float32;
  bool onHost = false;
  bool sharded = false;  // `elementCount` counts only the local shard, and may be 0.

  int64_t bytes() const { return elementCount * getElementBytes(dtype); }
};

class ParameterArray {
 public:
  ParameterArray(Backend& backend, ArraySpec spec) : backend_(backend), spec_(spec) {}

  explicit operator bool() const { return spec_.elementCount > 0 || spec_.sharded; }
  const ArraySpec& spec() const { return spec_; }

  // Offsets and counts are in elements.
  char* getPointer(int64_t offset);
  void write(int64_t offset, StoredType type, std::span<const uint8_t> bytes);
  std::vector<float> read(int64_t offset, int64_t count);

 private:
  void checkBounds(int64_t offset, int64_t count) const;

  Backend& backend_;
  const ArraySpec spec_;
  Buffer device_{backend_, spec_.onHost ? 0 : spec_.bytes()};
  std::vector<char> host_ = std::vector<char>(spec_.onHost ? spec_.bytes() : 0);
};

}  // namespace cerl
