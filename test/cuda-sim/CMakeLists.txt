# Compiles cuda/ for the host, against mocks of the toolkit's headers.
add_library(simulator OBJECT
  block.cc cublas.cc device_memory.cc fiber.cc runtime.cc tensor_cores.cc)
# `include` must be first, so that its cuda/ptx.cuh shadows the real header.
target_include_directories(simulator PUBLIC
  include . ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/native)
target_compile_options(simulator PUBLIC -Wall -Wextra -Wno-unknown-pragmas -fno-strict-aliasing)
# Shadow stacks and ASan's longjmp handling both assume one stack per thread.
set_source_files_properties(fiber.cc PROPERTIES
  COMPILE_OPTIONS "-fcf-protection=none;-fno-sanitize=address")
if(CERL_SANITIZE)
  target_compile_options(simulator PUBLIC -fsanitize=address -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(simulator PUBLIC -fsanitize=address)
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cc)
set_source_files_properties(${kernel_sources} TARGET_DIRECTORY cerl PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-xc++")
target_sources(cerl PRIVATE ${kernel_sources} ${host_sources} collective.cc)
target_link_libraries(cerl PRIVATE simulator)

add_executable(misuse misuse.cc ${PROJECT_SOURCE_DIR}/cuda/device.cc)
target_link_libraries(misuse PRIVATE simulator Threads::Threads)
set_target_properties(misuse PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/Release)

# A mock libnccl.so.2 for the communicator test.
add_library(nccl SHARED nccl.cc)
set_target_properties(nccl PROPERTIES SOVERSION 2 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/Release)
add_executable(transfers transfers.cc ${PROJECT_SOURCE_DIR}/cuda/device.cc
  ${PROJECT_SOURCE_DIR}/cuda/nccl/communicator.cc)
target_link_libraries(transfers PRIVATE simulator Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(transfers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/Release)
