# simd/routines.cpp is compiled once per instruction set: for the baseline with the rest of the
# layer, and here for the others. Highway enables a set only inside its own namespaces, so no inline
# function that the copies share can come to hold an instruction that a processor lacks.
target_compile_definitions(nybble_cpu PRIVATE HWY_HEADER_ONLY HWY_COMPILE_ONLY_STATIC)

function(nybble_instruction_set name highway_target)
  add_library(nybble_cpu_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simd/routines.cpp)
  target_link_libraries(nybble_cpu_${name} PRIVATE nybble_settings)
  target_compile_definitions(
    nybble_cpu_${name} PRIVATE HWY_HEADER_ONLY HWY_COMPILE_ONLY_STATIC NYBBLE_SET=${name}
                               HWY_BASELINE_TARGETS=${highway_target})
  target_sources(nybble_cpu PRIVATE $<TARGET_OBJECTS:nybble_cpu_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  nybble_instruction_set(avx2 HWY_AVX2)
  nybble_instruction_set(avx512 HWY_AVX3_ZEN4)
else()
  # Highway has no target for dot products alone. Only the loops in simd/ can make use of them.
  nybble_instruction_set(neon_dot HWY_NEON_WITHOUT_AES)
  target_compile_options(nybble_cpu_neon_dot PRIVATE -march=armv8.2-a+dotprod)
endif()
