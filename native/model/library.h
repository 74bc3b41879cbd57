// A shared library loaded with dlopen, so that only multi-rank jobs require it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace cerl {

// It is never unloaded. Open MPI's plug-ins require RTLD_GLOBAL.
class Library {
 public:
  Library(const char* file, const char* errorHint)
      : errorHint_(errorHint), handle_(dlopen(file, RTLD_NOW | RTLD_GLOBAL)) {
    if (!handle_) throwLoadError();
  }

  template <typename T = void>
  T* findSymbol(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throwLoadError();
    return reinterpret_cast<T*>(symbol);
  }

 private:
  [[noreturn]] void throwLoadError() const {
    throw std::runtime_error(dlerror() + (". " + errorHint_));
  }

  std::string errorHint_;
  void* handle_;
};

}  // namespace cerl
