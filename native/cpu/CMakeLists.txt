# Only Highway's headers are used, so the addon needs no library at run time.
find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h REQUIRED)

file(GLOB cpu_sources CONFIGURE_DEPENDS *.cc)
target_sources(cerl PRIVATE ${cpu_sources})

# kernels/ is compiled once per instruction set and compute dtype, each in a separate namespace. The
# linker keeps the first definition of an inline function, so the variants are archives, linked
# after the addon's objects and ordered from the oldest instruction set to the newest.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc)
function(add_variant name dtype)
  add_library(${name} STATIC ${kernel_sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name} PRIVATE ..)
  target_include_directories(${name} SYSTEM PRIVATE ${HIGHWAY_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE
    CERL_VARIANT=${name} CERL_COMPUTE_DTYPE=${dtype} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES)
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -fno-math-errno -fno-trapping-math -fno-strict-aliasing ${ARGN})
  target_link_libraries(cerl PRIVATE ${name})
endfunction()

add_variant(baseline_float32 float)
add_variant(baseline_bfloat16 Bfloat16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512cd -mavx512vl -mavx512dq -mavx512bw)
  add_variant(avx2_float32 float ${avx2})
  add_variant(avx2_bfloat16 Bfloat16 ${avx2})
  add_variant(avx512_float32 float ${avx512})
  add_variant(avx512_bfloat16 Bfloat16 ${avx512} -mavx512bf16)
endif()
