cmake_minimum_required(VERSION 3.24)

file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
project(arctune VERSION ${version} LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "arctune builds on Linux only, not on ${CMAKE_SYSTEM_NAME}")
endif()

option(ARCTUNE_WERROR "Treat compiler warnings as errors" "$ENV{ARCTUNE_WERROR}")
option(ARCTUNE_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)
option(ARCTUNE_TENSORRT "Build the TensorRT plugins, if TensorRT's headers are found" ON)
option(ARCTUNE_NATIVE_TESTS "Build the programs in tests/native" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# What all host code is compiled with. Unfused arithmetic gives the same bits with any compiler.
add_library(arctune_options INTERFACE)
target_include_directories(arctune_options INTERFACE plugins)
set(host_flags -Wall -Wextra -ffp-contract=off -fno-math-errno)
if(ARCTUNE_WERROR)
  list(APPEND host_flags -Werror)
endif()
if(ARCTUNE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND host_flags ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(arctune_options INTERFACE ${sanitizers})
endif()
target_compile_options(arctune_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

file(GLOB sources CONFIGURE_DEPENDS
     plugins/core/*.cc plugins/cpu/*.cc plugins/learner/*.cc plugins/onnxruntime/*.cc
     plugins/ops/*/*.cc)
list(REMOVE_ITEM sources ${PROJECT_SOURCE_DIR}/plugins/cpu/kernels.cc)
add_library(arctune SHARED ${sources})
# The learner's header includes arctune.h as it does once installed.
set_property(SOURCE plugins/learner/c_interface.cc plugins/learner/driver.cc
             PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/plugins/core)

find_package(Threads REQUIRED)
target_link_libraries(arctune PRIVATE arctune_options Threads::Threads)

# nodelete: a runtime unloads the library with its session options, which kernels can outlive.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(arctune PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
if(NOT ARCTUNE_SANITIZE)
  target_link_options(arctune PRIVATE LINKER:--no-undefined)
endif()
set_property(TARGET arctune PROPERTY LINK_DEPENDS ${exports})

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/install.cmake)

add_subdirectory(plugins/tensorrt)

if(ARCTUNE_NATIVE_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()
