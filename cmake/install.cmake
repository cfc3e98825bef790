# The library, its headers and the CMake package. A wheel holds the same tree in its package folder.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

target_include_directories(arctune INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/plugins/core>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/plugins/learner>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
install(TARGETS arctune EXPORT arctune LIBRARY)
install(FILES plugins/core/arctune.h plugins/learner/arctune_learner.h
              plugins/learner/arctune_learner.hpp TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/arctune)
install(EXPORT arctune NAMESPACE arctune:: FILE arctuneConfig.cmake DESTINATION ${package_folder})
# Nothing that was released is taken away, so any later version will do.
write_basic_package_version_file(arctuneConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/arctuneConfigVersion.cmake DESTINATION ${package_folder})

if(NOT SKBUILD)
  install(FILES LICENSE NOTICE TYPE DOC)
endif()
