target_compile_options(nybble_quantize PRIVATE -O3)
# No other library's bits are matched here, so the products may use fused multiply-adds.
set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/matrix.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=fast)
