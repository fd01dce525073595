# Targets for the test suites. Nothing is built: tools/dev.py installs the project into .venv on first use.
cmake_minimum_required(VERSION 3.20)
project(onnx-prism LANGUAGES NONE)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
set(dev "${Python3_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tools/dev.py")

enable_testing()
foreach(suite lit backend)
  add_custom_target(check-${suite} COMMAND ${dev} ${suite} USES_TERMINAL VERBATIM)
  add_test(NAME ${suite} COMMAND ${dev} ${suite})
  # Either suite may have to install into .venv first.
  set_tests_properties(${suite} PROPERTIES RESOURCE_LOCK venv)
endforeach()
add_custom_target(check-all COMMAND ${dev} test USES_TERMINAL VERBATIM)
