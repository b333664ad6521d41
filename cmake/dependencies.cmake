# Third-party C++ code is header-only. Installed headers serve if they are recent enough; otherwise
# the pinned ones are fetched from conda-forge into the build folder.
find_package(OpenMP REQUIRED COMPONENTS CXX)

# One folder must hold them all. fmt has had base.h since version 11.
function(nybble_has_all_headers result folder)
  foreach(header hwy/base.h fmt/base.h nlohmann/json.hpp)
    if(NOT EXISTS ${folder}/${header})
      set(${result} FALSE PARENT_SCOPE)
      return()
    endif()
  endforeach()
  file(STRINGS ${folder}/hwy/base.h minor REGEX "^#define HWY_MINOR ([4-9]|[1-9][0-9])")
  if(NOT minor)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

set(fetched ${PROJECT_BINARY_DIR}/third_party)
find_path(NYBBLE_THIRD_PARTY_INCLUDE hwy/highway.h HINTS ${fetched}/include
          VALIDATOR nybble_has_all_headers)

if(NOT NYBBLE_THIRD_PARTY_INCLUDE)
  if(NOT Python_EXECUTABLE)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  endif()
  file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/headers.txt packages REGEX "^[a-z]")
  message(STATUS "Fetching from conda-forge: ${packages}")
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/conda_install.py --no-deps ${fetched}
            ${packages}
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not fetch ${packages}. Either `pip install py-rattler` with "
                        "conda-forge in reach, or put their headers in one folder and pass it as "
                        "-DNYBBLE_THIRD_PARTY_INCLUDE=FOLDER")
  endif()
  set(NYBBLE_THIRD_PARTY_INCLUDE ${fetched}/include CACHE PATH "Third-party headers" FORCE)
endif()
