add_library(nybble_settings INTERFACE)
target_include_directories(nybble_settings INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                     ${PROJECT_SOURCE_DIR}/src)
target_include_directories(nybble_settings SYSTEM INTERFACE ${NYBBLE_THIRD_PARTY_INCLUDE})
# The codecs match other libraries bit for bit, so the compiler may not fuse their arithmetic.
target_compile_options(
  nybble_settings
  INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers
            -ffp-contract=off>)

# Libraries that we ship carry their own C++ runtime, so they load on older systems.
add_library(nybble_self_contained INTERFACE)
target_link_options(nybble_self_contained INTERFACE -static-libstdc++
                    LINKER:--exclude-libs,libstdc++.a)

# nybble_layer(FOLDER USES...) builds the .cpp files under src/FOLDER as the static library
# nybble_<last part of FOLDER>, then reads the folder's own layer.cmake, if it has one.
function(nybble_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  cmake_path(GET folder FILENAME name)
  add_library(nybble_${name} STATIC ${sources})
  target_link_libraries(nybble_${name} PUBLIC nybble_settings OpenMP::OpenMP_CXX)
  foreach(used IN LISTS ARGN)
    cmake_path(GET used FILENAME used_name)
    target_link_libraries(nybble_${name} PUBLIC nybble_${used_name})
  endforeach()
  include(src/${folder}/layer.cmake OPTIONAL)
endfunction()
