cmake_minimum_required(VERSION 3.18)
project(gpuviz LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# A top-level module, so that it is still found when a checkout shadows the installed package.
nanobind_add_module(_gpuviz_core STABLE_ABI NOMINSIZE gpuviz/core/module.cpp)
install(TARGETS _gpuviz_core LIBRARY DESTINATION .)

# Trials preload this. It defines functions of the C library, whose headers promise that a path is never null.
file(GLOB diversion_sources gpuviz/trials/diversion/*.c)
add_library(_gpuviz_diversion MODULE ${diversion_sources})
set_target_properties(_gpuviz_diversion PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
target_compile_options(_gpuviz_diversion PRIVATE -Wall -Wextra -fno-delete-null-pointer-checks -Wno-missing-attributes)
target_link_options(_gpuviz_diversion PRIVATE LINKER:-Bsymbolic,--hash-style=both)
target_link_libraries(_gpuviz_diversion PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _gpuviz_diversion LIBRARY DESTINATION .)

if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY widgets notebooks DESTINATION gpuviz PATTERN ".ipynb_checkpoints" EXCLUDE)
endif()
