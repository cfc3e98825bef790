# Adds the CUDA kernels: for the GPUs that CMAKE_CUDA_ARCHITECTURES names (as a definition or in
# the environment), else for those present. With neither, or with the value OFF, CUDA is skipped.

function(arctune_present_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  set(found "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${listing}")
    string(REPLACE "." "" found "${found}")
    list(REMOVE_DUPLICATES found)
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

if(NOT "$ENV{CMAKE_CUDA_ARCHITECTURES}" STREQUAL "")
  string(REGEX REPLACE "[, ]+" ";" CMAKE_CUDA_ARCHITECTURES "$ENV{CMAKE_CUDA_ARCHITECTURES}")
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  arctune_present_gpus(CMAKE_CUDA_ARCHITECTURES)
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES)
  message(STATUS "arctune: building without CUDA")
  target_sources(arctune PRIVATE plugins/cuda/absent.cc)
  return()
endif()

message(STATUS "arctune: building CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS plugins/cuda/*.cu plugins/ops/*/*.cu)
target_sources(arctune PRIVATE ${cuda_sources})
target_compile_definitions(arctune PRIVATE ARCTUNE_WITH_CUDA)
target_compile_options(arctune PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-O3 --expt-relaxed-constexpr>)
set_target_properties(arctune PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON
  CUDA_VISIBILITY_PRESET hidden)
