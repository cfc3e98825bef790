# Compiles the vector kernels once for each instruction set. plugins/cpu/isa.cc chooses among them.

set(ARCTUNE_ISAS baseline)
set(ARCTUNE_FLAGS_baseline "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND ARCTUNE_ISAS avx2 avx512)
  set(ARCTUNE_FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(ARCTUNE_FLAGS_avx512 ${ARCTUNE_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # These releases warn about the undefined lanes in their own intrinsics.
    list(APPEND ARCTUNE_FLAGS_avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
endif()

foreach(isa IN LISTS ARCTUNE_ISAS)
  add_library(arctune_${isa} OBJECT plugins/cpu/kernels.cc)
  target_compile_definitions(arctune_${isa} PRIVATE ARCTUNE_KERNEL_TABLE=${isa}_kernels)
  target_compile_options(arctune_${isa} PRIVATE ${ARCTUNE_FLAGS_${isa}})
  target_link_libraries(arctune_${isa} PRIVATE arctune_options)
  target_link_libraries(arctune PRIVATE arctune_${isa})
endforeach()
