# The codecs are plain loops, which the compiler vectorises only if a comparison cannot trap.
target_compile_options(nybble_formats PRIVATE -O3 -fno-trapping-math)
