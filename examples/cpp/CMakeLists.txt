cmake_minimum_required(VERSION 3.24)
project(margin_loss LANGUAGES CXX)

find_package(arctune 0.1 REQUIRED)
find_package(onnxruntime REQUIRED)

add_executable(margin_loss margin_loss.cc)
target_compile_features(margin_loss PRIVATE cxx_std_17)
target_compile_definitions(margin_loss PRIVATE ARCTUNE_LIBRARY="$<TARGET_FILE:arctune::arctune>")
target_link_libraries(margin_loss PRIVATE arctune::arctune onnxruntime::onnxruntime)
