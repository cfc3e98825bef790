cmake_minimum_required(VERSION 3.24)
project(corrections LANGUAGES CXX)

find_package(arctune 0.1 REQUIRED)
find_package(onnxruntime REQUIRED)
find_package(Threads REQUIRED)
# conda-forge keeps the headers deeper than its package says.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)

add_executable(corrections corrections.cc)
target_compile_features(corrections PRIVATE cxx_std_17)
target_include_directories(corrections SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
# ONNX Runtime may come with a later libstdc++ than the compiler's.
target_link_directories(corrections PRIVATE $<TARGET_FILE_DIR:onnxruntime::onnxruntime>)
target_link_libraries(corrections PRIVATE arctune::arctune onnxruntime::onnxruntime Threads::Threads)
