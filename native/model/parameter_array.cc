#include "model/parameter_array.h"

#include "model/check.h"

namespace cerl {
namespace {

// std::float16_t would require the system's libgcc_s to be from GCC 12 or later.
struct Float16 {
  uint16_t bits;
};

float toFloat(Float16 value) {
  constexpr int kFractionBits = 10;
  constexpr int kSpecialExponent = 31;
  constexpr int kBias = 15;
  const int exponent = (value.bits >> kFractionBits) & kSpecialExponent;
  const int fraction = value.bits & ((1 << kFractionBits) - 1);
  const int significand = exponent == 0 ? fraction : fraction + (1 << kFractionBits);
  float magnitude = ldexpf(significand, std::max(exponent, 1) - kBias - kFractionBits);
  if (exponent == kSpecialExponent) magnitude = fraction == 0 ? INFINITY : NAN;
  return value.bits >> 15 ? -magnitude : magnitude;
}

}  // namespace

char* ParameterArray::getPointer(int64_t offset) {
  return (spec_.onHost ? host_.data() : device_.data()) + offset * getElementBytes(spec_.dtype);
}

void ParameterArray::checkBounds(int64_t offset, int64_t count) const {
  check(spec_.elementCount > 0, "store must name a buffer that was allocated");
  checkRange(count, 1, spec_.elementCount, "count");
  checkRange(offset, 0, spec_.elementCount - count, "offset");
}

void ParameterArray::write(int64_t offset, StoredType type, std::span<const uint8_t> bytes) {
  const int64_t elementBytes = getElementBytes(type);
  const int64_t count = std::ssize(bytes) / elementBytes;
  check(count * elementBytes == std::ssize(bytes),
        "bytes.length must be a multiple of the dtype's size");
  checkBounds(offset, count);
  const auto copyIn = [&](const void* values) {
    const int64_t size = count * getElementBytes(spec_.dtype);
    if (!spec_.onHost) return backend_.upload(getPointer(offset), values, size);
    memcpy(getPointer(offset), values, size);
  };
  const void* data = bytes.data();
  const bool isFloat32 = spec_.dtype == Dtype::float32;
  if (type == (isFloat32 ? StoredType::float32 : StoredType::bfloat16)) return copyIn(data);

  std::vector<float> converted;
  if (type == StoredType::bfloat16) converted = convertToFloat32<Bfloat16>(data, count);
  if (type == StoredType::float16) converted = convertToFloat32<Float16>(data, count);
  const float* values = converted.empty() ? static_cast<const float*>(data) : converted.data();
  if (isFloat32) return copyIn(values);

  std::vector<Bfloat16> rounded(count);
  std::transform(values, values + count, rounded.begin(), toBfloat16);
  copyIn(rounded.data());
}

std::vector<float> ParameterArray::read(int64_t offset, int64_t count) {
  checkBounds(offset, count);
  const auto copyOut = [&]<typename T>(const T* values) {
    return spec_.onHost ? std::vector(values, values + count)
                        : downloadValues(backend_, values, count);
  };
  const void* data = getPointer(offset);
  if (spec_.dtype == Dtype::float32) return copyOut(static_cast<const float*>(data));
  return convertToFloat32<Bfloat16>(copyOut(static_cast<const Bfloat16*>(data)).data(), count);
}

}  // namespace cerl
