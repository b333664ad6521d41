target_link_libraries(nybble_ranks PRIVATE ${CMAKE_DL_LIBS})
