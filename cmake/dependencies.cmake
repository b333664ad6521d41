# Third-party C++ code is header-only.
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_path(NYBBLE_THIRD_PARTY_INCLUDE hwy/highway.h REQUIRED)
