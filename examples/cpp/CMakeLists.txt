cmake_minimum_required(VERSION 3.24)
project(margin_loss LANGUAGES CXX)

find_package(arctune 0.1 REQUIRED)
find_package(onnxruntime REQUIRED)
# conda-forge keeps the headers deeper than its package says.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)

add_executable(margin_loss margin_loss.cc)
target_compile_features(margin_loss PRIVATE cxx_std_17)
target_compile_definitions(margin_loss PRIVATE ARCTUNE_LIBRARY="$<TARGET_FILE:arctune::arctune>")
target_include_directories(margin_loss SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
# ONNX Runtime may come with a later libstdc++ than the compiler's.
target_link_directories(margin_loss PRIVATE $<TARGET_FILE_DIR:onnxruntime::onnxruntime>)
target_link_libraries(margin_loss PRIVATE arctune::arctune onnxruntime::onnxruntime)
