# With onnx-prism on the PATH: cmake -S examples/cmake -B build/example && cmake --build build/example
cmake_minimum_required(VERSION 3.20)
project(classifier LANGUAGES NONE)

execute_process(COMMAND onnx-prism --cmake-dir
  OUTPUT_VARIABLE onnx_prism_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include("${onnx_prism_dir}/OnnxPrism.cmake")

onnx_prism_compile(classifier MODEL ../classifier.onnxtext VERIFY)

# The module needs no Python: IREE's own runner is a C program.
enable_testing()
add_test(NAME loss COMMAND iree-run-module "--module=$<TARGET_PROPERTY:classifier,ONNX_PRISM_MODULE>" --function=main
  --input=1x2xf32=0 --input=1xi64=1 --expected_output=f32=1.0986123)
