# The extension module. It holds the whole library, so the package needs no library search path.
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE nybble_bench nybble_self_contained)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_property(
  SOURCE bindings/module.cpp
  PROPERTY COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}"
           NYBBLE_BUILT_WITH_CUDA=$<TARGET_EXISTS:nybble_cuda_plugin>)

set(binaries _native)
if(TARGET nybble_cuda_plugin)
  list(APPEND binaries nybble_cuda_plugin nybble-prove)
endif()

install(TARGETS ${binaries} DESTINATION nybble COMPONENT python EXCLUDE_FROM_ALL)
# conda-forge's compiler adds its own folder to every binary's search path.
foreach(binary IN LISTS binaries)
  install(
    CODE "file(RPATH_REMOVE FILE
               \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/nybble/$<TARGET_FILE_NAME:${binary}>\")"
    COMPONENT python EXCLUDE_FROM_ALL)
endforeach()

# Relative links make out/nybble a whole package, so PYTHONPATH=build/out needs no installing.
set(package ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/nybble)
file(REMOVE_RECURSE ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS nybble/[a-z]* nybble/__*__.py)
get_target_property(suffix _native SUFFIX)
foreach(target IN LISTS modules ITEMS ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_native${suffix})
  cmake_path(GET target FILENAME name)
  cmake_path(RELATIVE_PATH target BASE_DIRECTORY ${package})
  file(CREATE_LINK ${target} ${package}/${name} SYMBOLIC)
endforeach()

add_custom_target(python)
add_dependencies(python ${binaries})
if(SKBUILD AND TARGET spills)
  add_dependencies(python spills)
endif()
