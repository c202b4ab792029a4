cmake_minimum_required(VERSION 3.18)
project(gpuviz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# A top-level module, so that it is still found when a checkout shadows the installed package.
nanobind_add_module(_gpuviz_core STABLE_ABI NOMINSIZE gpuviz/core/module.cpp)
install(TARGETS _gpuviz_core LIBRARY DESTINATION .)

if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY widgets notebooks DESTINATION gpuviz PATTERN ".ipynb_checkpoints" EXCLUDE)
endif()
