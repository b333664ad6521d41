# The .cpp files (registry entries, plans, the loader) need no nvcc. The .cu files are the plug-in.
target_link_libraries(nybble_cuda PRIVATE ${CMAKE_DL_LIBS})
set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/loader.cpp
             PROPERTY COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")

if(NYBBLE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NYBBLE_CUDA AND CMAKE_CUDA_COMPILER)
  # A folder of its own, because CMake cannot enable a language inside a function.
  add_subdirectory(${CMAKE_CURRENT_LIST_DIR})
elseif(NYBBLE_CUDA)
  message(WARNING "nvcc was not found, so this build of nybble runs on the CPU only")
else()
  message(STATUS "NYBBLE_CUDA is off, so this build of nybble runs on the CPU only")
endif()
