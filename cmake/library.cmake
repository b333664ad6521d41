# libnybble.so, the public headers and the CMake package: find_package(nybble), then nybble::nybble.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(nybble SHARED $<TARGET_OBJECTS:nybble_api> $<TARGET_OBJECTS:nybble_core>
                          $<TARGET_OBJECTS:nybble_formats> $<TARGET_OBJECTS:nybble_engine>)
add_library(nybble::nybble ALIAS nybble)
target_link_libraries(nybble PRIVATE nybble_api nybble_self_contained)
target_link_options(nybble PRIVATE LINKER:--no-undefined
                    LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
# A linker with a sysroot of its own, such as conda-forge's, does not find the libgomp that we need.
target_link_options(nybble INTERFACE LINKER:--allow-shlib-undefined)
target_compile_features(nybble INTERFACE cxx_std_20)
target_include_directories(nybble INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
install(TARGETS nybble EXPORT nybble INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/nybble TYPE INCLUDE)
install(EXPORT nybble NAMESPACE nybble:: FILE nybbleConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(nybbleConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nybbleConfigVersion.cmake DESTINATION ${package_folder})

# The plug-in is looked for beside the library.
if(TARGET nybble_cuda_plugin)
  add_dependencies(nybble nybble_cuda_plugin nybble-prove)
  install(TARGETS nybble_cuda_plugin nybble-prove DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
