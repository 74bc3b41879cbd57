# One addon per back end. `node dist/scripts/build.js <target>` configures and builds this.
cmake_minimum_required(VERSION 4.4)
project(cerl LANGUAGES CXX)

set(CERL_BACKEND cpu CACHE STRING "The back end to link: cpu, cuda or sim")
option(CERL_SANITIZE "The build uses AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

file(GLOB shared_sources CONFIGURE_DEPENDS native/model/*.cc native/binding/*.cc)
add_library(cerl MODULE ${shared_sources})
# A package carries the libraries that the addon needs beside it.
set_target_properties(cerl PROPERTIES PREFIX "" SUFFIX ".node" BUILD_RPATH "$ORIGIN")
target_include_directories(cerl PRIVATE native)
target_include_directories(cerl SYSTEM PRIVATE ${CMAKE_JS_INC})
target_compile_definitions(cerl PRIVATE
  NAPI_VERSION=10 NAPI_CPP_EXCEPTIONS NODE_ADDON_API_CPP_EXCEPTIONS_ALL)
target_compile_options(cerl PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
# CUDA's and MPI's threads may outlive the worker that loaded the addon.
target_link_options(cerl PRIVATE "LINKER:-z,nodelete")
# Node loads the system's libstdc++ and libgcc_s first, which may be older than the compiler's. So the
# addon takes only the unwinder from libgcc_s, and links the rest statically.
if(NOT CERL_SANITIZE)
  set(CMAKE_CXX_STANDARD_LIBRARIES "-l:libstdc++.a -lgcc")
  target_link_options(cerl PRIVATE
    -static-libstdc++ LINKER:--strip-debug
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/native/binding/exports.map")
endif()
find_package(Threads REQUIRED)
target_link_libraries(cerl PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Each of these adds its own sources and libraries to `cerl`.
if(CERL_BACKEND STREQUAL "cpu")
  add_subdirectory(native/cpu)
elseif(CERL_BACKEND STREQUAL "cuda")
  add_subdirectory(cuda)
elseif(CERL_BACKEND STREQUAL "sim")
  add_subdirectory(test/cuda-sim)
else()
  message(FATAL_ERROR "CERL_BACKEND is ${CERL_BACKEND}; expected cpu, cuda or sim")
endif()
