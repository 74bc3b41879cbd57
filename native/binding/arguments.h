// Reads JavaScript arguments. Values are validated and copied, so later mutations in JavaScript
// cannot affect the engine thread.
#pragma once

#include <napi.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace cerl {

class Fields {
 public:
  Fields(Napi::Value value, const char* name) : env_(value.Env()) {
    if (!value.IsObject()) throwTypeError(name, "an object");
    object_ = value.As<Napi::Object>();
  }

  bool has(const char* name) const { return !object_.Get(name).IsUndefined(); }

  // False if the field is undefined.
  bool readOptionalFlag(const char* name) const { return has(name) && readFlag(name); }

  Fields readObject(const char* name) const { return Fields(object_.Get(name), name); }

  std::optional<Fields> readOptionalObject(const char* name) const {
    return has(name) ? std::optional(readObject(name)) : std::nullopt;
  }

  std::string readString(const char* name) const {
    const Napi::Value value = object_.Get(name);
    if (!value.IsString()) throwTypeError(name, "a string");
    return value.As<Napi::String>();
  }

  // Calls `readElement` with the array's fields and each index, as a field name.
  template <typename ReadElement>
  auto readArray(const char* name, ReadElement readElement) const {
    const Napi::Value value = object_.Get(name);
    if (!value.IsArray()) throwTypeError(name, "an array");
    const Fields array(value, name);
    std::vector<std::invoke_result_t<ReadElement, Fields, const char*>> elements;
    for (uint32_t index = 0; index < value.As<Napi::Array>().Length(); index++) {
      elements.push_back(std::invoke(readElement, array, std::to_string(index).c_str()));
    }
    return elements;
  }

  template <typename T>
  std::vector<T> readObjects(const char* name, T (*convert)(const Fields&)) const {
    return readArray(name, [&](const Fields& array, const char* index) {
      return convert(array.readObject(index));
    });
  }

  bool readFlag(const char* name) const {
    const Napi::Value value = object_.Get(name);
    if (!value.IsBoolean()) throwTypeError(name, "a boolean");
    return value.As<Napi::Boolean>();
  }

  float readFloat(const char* name) const {
    const double value = readNumber(name);
    if (!(std::abs(value) <= std::numeric_limits<float>::max()))
      throwTypeError(name, "a finite number");
    return static_cast<float>(value);
  }

  int64_t readInteger(const char* name, int64_t min, int64_t max) const {
    const double value = readNumber(name);
    if (value >= min && value <= max && value == std::floor(value))
      return static_cast<int64_t>(value);
    throwTypeError(name,
                   "an integer in [" + std::to_string(min) + ", " + std::to_string(max) + "]");
  }

  int32_t readCount(const char* name) const {
    return static_cast<int32_t>(readInteger(name, 0, std::numeric_limits<int32_t>::max()));
  }

  // `names` are in the order of the enumeration.
  template <typename Enum>
  Enum readEnum(const char* name, std::initializer_list<const char*> names) const {
    const Napi::Value value = object_.Get(name);
    const std::string actual = value.IsString() ? value.As<Napi::String>().Utf8Value() : "";
    std::string expected = "one of";
    for (const char* const& candidate : names) {
      if (actual == candidate) return static_cast<Enum>(&candidate - names.begin());
      expected += std::string(" ") + candidate;
    }
    throwTypeError(name, expected);
  }

  // A typed array whose bytes are records of type T.
  template <typename T>
  std::vector<T> readRecords(const char* name) const {
    const Napi::Value value = object_.Get(name);
    if (!value.IsTypedArray()) throwTypeError(name, "a typed array");
    const size_t bytes = value.As<Napi::TypedArray>().ByteLength();
    if (bytes % sizeof(T) != 0) throwTypeError(name, "a multiple of the record size in length");
    void* data = nullptr;
    const napi_status status =
        napi_get_typedarray_info(env_, value, nullptr, nullptr, &data, nullptr, nullptr);
    if (status != napi_ok) throwTypeError(name, "a readable typed array");
    std::vector<T> records(bytes / sizeof(T));
    if (bytes > 0) memcpy(records.data(), data, bytes);
    return records;
  }

 private:
  double readNumber(const char* name) const {
    const Napi::Value value = object_.Get(name);
    if (!value.IsNumber()) throwTypeError(name, "a number");
    return value.As<Napi::Number>();
  }

  [[noreturn]] void throwTypeError(const char* name, const std::string& expected) const {
    throw Napi::TypeError::New(env_, name + (" must be " + expected));
  }

  Napi::Env env_;
  Napi::Object object_;
};

}  // namespace cerl
