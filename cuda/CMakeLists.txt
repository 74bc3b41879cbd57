# scripts/build.ts sets CMAKE_CUDA_COMPILER.
# Machine code for A100, L40S, H100, B200 and RTX 50, and PTX for later GPUs. CUDAARCHS overrides it.
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100-real 120-real 90-virtual)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 13.5 REQUIRED)

file(GLOB kernel_sources CONFIGURE_DEPENDS *.cu)
add_library(kernels OBJECT ${kernel_sources})
target_include_directories(kernels PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/native)
set_target_properties(kernels PROPERTIES CUDA_STANDARD 23 CUDA_VISIBILITY_PRESET hidden)
target_compile_options(kernels PRIVATE -lineinfo -Xptxas=--warn-on-spills)

file(GLOB host_sources CONFIGURE_DEPENDS *.cc nccl/*.cc)
target_sources(cerl PRIVATE ${host_sources} $<TARGET_OBJECTS:kernels>)
target_include_directories(cerl PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(cerl PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(cerl PRIVATE CUDA::cudart_static CUDA::cublas)

# The profiler behind bench/kernels.ts. An installed toolkit may lack CUPTI.
if(TARGET CUDA::cupti)
  add_library(kernel_trace MODULE ${PROJECT_SOURCE_DIR}/bench/kernel_trace.cc)
  set_target_properties(kernel_trace PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/Release)
  target_link_libraries(kernel_trace PRIVATE CUDA::cupti)
endif()
