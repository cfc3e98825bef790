# libarctune_rtx_link.so serves the Python package, and needs no SDK.
add_library(arctune_rtx_link MODULE rtx_link.cc)
set_target_properties(arctune_rtx_link PROPERTIES
  NO_SONAME ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_options(arctune_rtx_link PRIVATE
  LINKER:-soname,libtensorrt_rtx.so LINKER:--auxiliary,libtensorrt_rtx.so.1 -nostartfiles)
if(SKBUILD)
  install(TARGETS arctune_rtx_link LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

if(NOT ARCTUNE_TENSORRT)
  return()
endif()

# libarctune_tensorrt.so needs TensorRT's headers, and links to neither TensorRT nor CUDA.
if(NOT TENSORRT_ROOT)
  set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}")
endif()
if(TENSORRT_ROOT)
  find_path(tensorrt_headers NvInferRuntime.h PATHS ${TENSORRT_ROOT} NO_DEFAULT_PATH NO_CACHE
            PATH_SUFFIXES include include/${CMAKE_LIBRARY_ARCHITECTURE})
else()
  find_path(tensorrt_headers NvInferRuntime.h NO_CACHE)
endif()
find_path(cuda_headers cuda_runtime_api.h NO_CACHE PATH_SUFFIXES include
          HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUDAToolkit_ROOT}
                ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda)

if(NOT tensorrt_headers)
  set(obstacle "NvInferRuntime.h was not found; point TENSORRT_ROOT at the TensorRT SDK")
elseif(NOT cuda_headers)
  set(obstacle "cuda_runtime_api.h was not found; point CUDA_HOME at the CUDA toolkit")
else()
  file(STRINGS ${tensorrt_headers}/NvInferRuntime.h aliasing REGEX "IPluginV3OneBuildV2")
  if(NOT aliasing)
    set(obstacle "the headers in ${tensorrt_headers} are older than TensorRT 10.3")
  endif()
endif()
if(obstacle AND TENSORRT_ROOT)
  message(FATAL_ERROR "arctune: TENSORRT_ROOT is ${TENSORRT_ROOT}, but ${obstacle}")
elseif(obstacle)
  message(STATUS "arctune: building no TensorRT plugin library: ${obstacle}")
  return()
endif()
message(STATUS "arctune: building the TensorRT plugins with the headers in ${tensorrt_headers}")

add_library(arctune_tensorrt SHARED call.cc fields.cc host.cc library.cc plugin.cc)
target_include_directories(arctune_tensorrt SYSTEM PRIVATE ${tensorrt_headers} ${cuda_headers})
target_link_libraries(arctune_tensorrt PRIVATE arctune arctune_options ${CMAKE_DL_LIBS})
# nodelete: a registry keeps the creators after the library is closed.
target_link_options(arctune_tensorrt PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(arctune_tensorrt PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON
  EXPORT_NAME tensorrt
  INSTALL_RPATH $ORIGIN
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS arctune_tensorrt EXPORT arctune LIBRARY)
