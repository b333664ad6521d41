# Sets CMAKE_CUDA_ARCHITECTURES. Each one costs a whole compilation of the plug-in.
set(NYBBLE_CUDA_ARCHITECTURES "" CACHE STRING
    "all, or a list as in CUDA_ARCHITECTURES; by default those of this machine's cards")

# Code for sm_100 also runs on the rest of its family, and its PTX on any later card.
set(code_for_80 80-real)
set(code_for_89 89-real)
set(code_for_90 90a-real)
set(code_for_100 100)
set(code_for_120 120f-real)
set(all_code ${code_for_80} ${code_for_89} ${code_for_90} ${code_for_100} ${code_for_120})

set(wanted ${NYBBLE_CUDA_ARCHITECTURES})
if(NOT wanted)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+[.][0-9]" cards "${cards}")
  foreach(card IN LISTS cards)
    if(card MATCHES "^(8[.]9|9[.]0)$")
      string(REPLACE "." "" card ${card})
      list(APPEND wanted ${code_for_${card}})
    elseif(card VERSION_LESS 9)
      list(APPEND wanted ${code_for_80})
    elseif(card MATCHES "^12[.]")
      list(APPEND wanted ${code_for_120})
    else()
      list(APPEND wanted ${code_for_100})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES wanted)
endif()
# Without a card, a package could be meant for any, and a development build is for Hopper.
if(wanted STREQUAL "all" OR (NOT wanted AND SKBUILD))
  set(wanted ${all_code})
elseif(NOT wanted)
  set(wanted ${code_for_90})
endif()
message(STATUS "Building the CUDA plug-in for ${wanted}")
set(CMAKE_CUDA_ARCHITECTURES ${wanted})
