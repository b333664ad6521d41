# libnybble_cuda.so. It links no NVIDIA shared library: the static runtime finds the driver itself.
include(architectures.cmake)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Such as Debian 12's, which does not know this flag of nvcc.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

file(GLOB_RECURSE plugin_sources CONFIGURE_DEPENDS *.cu)
add_library(nybble_cuda_plugin MODULE ${plugin_sources})
set_target_properties(
  nybble_cuda_plugin
  PROPERTIES OUTPUT_NAME nybble_cuda
             CUDA_STANDARD 20
             CUDA_RUNTIME_LIBRARY Static
             CUDA_VISIBILITY_PRESET hidden)
target_compile_options(
  nybble_cuda_plugin
  PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
          -Xfatbin=--compress-all -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
target_link_libraries(nybble_cuda_plugin PRIVATE nybble_core nybble_self_contained)
target_link_options(nybble_cuda_plugin PRIVATE LINKER:--no-undefined LINKER:--as-needed)

# The child process in which new kernels prove themselves. It lies beside the plug-in.
add_executable(nybble-prove ${PROJECT_SOURCE_DIR}/src/prove/main.cpp)
target_link_libraries(nybble-prove PRIVATE nybble_cuda nybble_self_contained)
target_link_options(nybble-prove PRIVATE LINKER:--allow-shlib-undefined LINKER:--gc-sections)

# Development builds and the wheel for every card fail on spills. A build for one's own machine does
# not, as another release of nvcc may place registers differently.
if(NYBBLE_TESTS OR (SKBUILD AND NYBBLE_CUDA_ARCHITECTURES STREQUAL "all"))
  find_program(NYBBLE_CUOBJDUMP cuobjdump HINTS ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/bin REQUIRED)
  set(script ${PROJECT_SOURCE_DIR}/tools/spills.py)
  add_custom_command(
    OUTPUT spills.stamp
    COMMAND ${Python_EXECUTABLE} ${script} ${NYBBLE_CUOBJDUMP} $<TARGET_FILE:nybble_cuda_plugin>
    COMMAND ${CMAKE_COMMAND} -E touch spills.stamp
    DEPENDS nybble_cuda_plugin ${script})
  add_custom_target(spills ALL DEPENDS spills.stamp)
endif()
