// RAII wrappers for back-end memory.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "model/backend.h"

namespace cerl {

class Buffer {
 public:
  Buffer() = default;
  Buffer(Backend& backend, int64_t bytes)
      : data_(bytes > 0 ? backend.allocate(bytes) : nullptr, {&backend, bytes}) {}

  char* data() const { return static_cast<char*>(data_.get()); }
  int64_t bytes() const { return data_ ? data_.get_deleter().bytes : 0; }
  explicit operator bool() const { return data_ != nullptr; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_.get());
  }

 private:
  struct Deleter {
    Backend* backend;
    int64_t bytes;
    void operator()(void* data) const { backend->release(data, bytes); }
  };
  std::unique_ptr<void, Deleter> data_;
};

template <typename T>
std::vector<T> downloadValues(Backend& backend, const T* data, int64_t count) {
  std::vector<T> values(count);
  backend.download(values.data(), data, count * sizeof(T));
  return values;
}

// A variable-length device array. It is reallocated only when it grows.
template <typename T>
class DeviceList {
 public:
  explicit DeviceList(Backend& backend) : backend_(backend) {}

  T* data() const { return buffer_.as<T>(); }

  T* reserve(int64_t count) {
    constexpr int64_t kMinBytes = 4096;
    const int64_t bytes = std::max<int64_t>(count * sizeof(T), kMinBytes);
    if (bytes > buffer_.bytes()) {
      backend_.clearGraphs();
      buffer_ = Buffer(backend_, 2 * bytes);
    }
    return data();
  }

  T* assign(const std::vector<T>& values) {
    reserve(std::ssize(values));
    if (!values.empty()) backend_.upload(data(), values.data(), values.size() * sizeof(T));
    return data();
  }

 private:
  Backend& backend_;
  Buffer buffer_;
};

// A bump allocator for matrices. With a null `base` it only measures their total size.
class Arena {
 public:
  explicit Arena(char* base = nullptr) : base_(base) {}

  Matrix allocate(Dtype dtype, int64_t rows, int64_t cols) {
    const Matrix matrix{base_ ? base_ + usedBytes_ : nullptr, dtype, rows, cols, cols};
    usedBytes_ += roundUp(matrix.bytes(), kAlignment);
    return matrix;
  }

  int64_t usedBytes() const { return usedBytes_; }

  static constexpr int64_t kAlignment = 256;

 private:
  char* base_;
  int64_t usedBytes_ = 0;
};

}  // namespace cerl
