# What Python cannot reach. `make test` builds the target native_tests and runs ctest.
add_custom_target(native_tests)

# Exits with 77, before running any of the code under test, on a machine without the instructions.
add_library(isa_test_main OBJECT isa_test_main.cc ${PROJECT_SOURCE_DIR}/plugins/cpu/isa.cc)
target_link_libraries(isa_test_main PRIVATE arctune_options)

foreach(isa IN LISTS ARCTUNE_ISAS)
  add_library(vector_checks_${isa} OBJECT vector_math.cc vector_memory.cc)
  target_compile_options(vector_checks_${isa} PRIVATE ${ARCTUNE_FLAGS_${isa}})
  target_link_libraries(vector_checks_${isa} PRIVATE arctune_options)

  list(TRANSFORM ARCTUNE_ISAS PREPEND arctune_ OUTPUT_VARIABLE kernel_tables)
  add_executable(vectors_${isa})
  target_link_libraries(vectors_${isa}
                        PRIVATE isa_test_main vector_checks_${isa} ${kernel_tables} arctune_options)
  add_dependencies(native_tests vectors_${isa})
  add_test(NAME vectors_${isa} COMMAND vectors_${isa} ${isa})
  set_tests_properties(vectors_${isa} PROPERTIES SKIP_RETURN_CODE 77)

  if(NOT ARCTUNE_SANITIZE)
    add_test(NAME symbols_${isa}
             COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/one_symbol.sh ${CMAKE_NM}
                     $<TARGET_OBJECTS:arctune_${isa}> ${isa}_kernels)
  endif()
endforeach()

# The adapters around a table of ops that only tests have: see tests/ops/test_trial_ops.py.
if(NOT CMAKE_CROSSCOMPILING)
  set(trial_sources ${sources} ${PROJECT_SOURCE_DIR}/plugins/cuda/absent.cc)
  list(FILTER trial_sources EXCLUDE REGEX "/plugins/(ops/[^/]+/[^/]+|learner/[^/]+|core/op_table.cc)$")
  list(TRANSFORM ARCTUNE_ISAS PREPEND arctune_ OUTPUT_VARIABLE kernel_tables)
  add_library(arctune_trial SHARED ${trial_sources} trial/kernels.cc trial/op_table.cc)
  target_link_libraries(arctune_trial PRIVATE ${kernel_tables} arctune_options Threads::Threads)
  target_link_options(arctune_trial PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(arctune_trial PROPERTIES
    DEFINE_SYMBOL arctune_EXPORTS
    LIBRARY_OUTPUT_DIRECTORY trial
    OUTPUT_NAME arctune)
  add_dependencies(native_tests arctune_trial)
endif()

# Lets the op tests reach a cross-compiled library: see remote/remote_library.py.
add_executable(runner EXCLUDE_FROM_ALL remote/runner.cc)
target_link_libraries(runner PRIVATE arctune arctune_options)

find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h HINTS ENV ONNXRUNTIME_ROOT
          PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session)
if(ONNXRUNTIME_INCLUDE)
  add_executable(onnxruntime_api onnxruntime_api.cc)
  target_include_directories(onnxruntime_api SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
  target_link_libraries(onnxruntime_api PRIVATE arctune_options)
  set_source_files_properties(onnxruntime_api.cc PROPERTIES COMPILE_OPTIONS -Wno-ignored-attributes)
  add_dependencies(native_tests onnxruntime_api)
  add_test(NAME onnxruntime_api COMMAND onnxruntime_api)
elseif(DEFINED ENV{ONNXRUNTIME_ROOT})
  message(FATAL_ERROR "onnxruntime_c_api.h is not under ONNXRUNTIME_ROOT, $ENV{ONNXRUNTIME_ROOT}")
else()
  add_test(NAME onnxruntime_api
           COMMAND sh -c "echo needs the official header under ONNXRUNTIME_ROOT; exit 77")
  set_tests_properties(onnxruntime_api PROPERTIES SKIP_RETURN_CODE 77)
endif()

# The learner, for tests/device/test_native.py. The sanitized programs have their own copy of it.
add_executable(drive_learner drive_learner.cc)
target_link_libraries(drive_learner PRIVATE arctune arctune_options Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(native_tests drive_learner)

file(GLOB learner_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/plugins/learner/*.cc)
foreach(sanitizers address,undefined thread)
  string(REGEX MATCH "^[a-z]+" name ${sanitizers})
  set(program drive_learner_${name})
  add_executable(${program} EXCLUDE_FROM_ALL drive_learner.cc ${learner_sources})
  target_compile_options(${program} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all -O1 -g1)
  target_link_options(${program} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${program} PRIVATE arctune arctune_options Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
