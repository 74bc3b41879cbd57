// Argument validation. It runs before any back-end call, so no input can index out of bounds.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "model/numbers.h"

namespace cerl {

inline void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void checkRange(int64_t value, int64_t min, int64_t max, const char* name) {
  if (value >= min && value <= max) return;
  throw std::invalid_argument(std::string(name) + " must be in [" + std::to_string(min) + ", " +
                              std::to_string(max) + "], got " + std::to_string(value));
}

void checkLength(const auto& values, int64_t length, const char* name) {
  if (std::ssize(values) == length) return;
  throw std::invalid_argument(std::string(name) + ".length must be " + std::to_string(length) +
                              ", got " + std::to_string(values.size()));
}

inline void checkEach(const std::vector<int32_t>& values, int64_t min, int64_t max,
                      const char* name) {
  for (const int32_t value : values) checkRange(value, min, max, name);
}

// `starts` must partition `entryCount` entries into `listCount` lists of at least `minLength`.
inline void checkStarts(const std::vector<int32_t>& starts, int64_t listCount, int64_t entryCount,
                        int64_t minLength, const char* name) {
  checkLength(starts, listCount + 1, name);
  checkRange(starts.front(), 0, 0, name);
  for (int64_t list = 0; list < listCount; list++) {
    checkRange(starts[list + 1], starts[list] + minLength, entryCount, name);
  }
  checkRange(starts.back(), entryCount, entryCount, name);
}

}  // namespace cerl
