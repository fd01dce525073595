# onnx_prism_compile(<target> MODEL <file> [OUTPUT <file>] [DEVICE <name>] [ARCH <name>] [VERIFY] [INPUTS <file.npz>]
#                    [DEPENDS <file>...])
#
# Adds <target> to the default build. It compiles the model whenever that has changed, to <target>.vmfb in the current
# binary folder unless OUTPUT is given. The target's property ONNX_PRISM_MODULE holds the module's path.
include_guard(GLOBAL)
cmake_policy(VERSION 3.20)

find_program(ONNX_PRISM_EXECUTABLE onnx-prism REQUIRED DOC "The onnx-prism command")

function(onnx_prism_compile target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "VERIFY" "MODEL;OUTPUT;DEVICE;ARCH;INPUTS" "DEPENDS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "onnx_prism_compile(${target}) does not know: ${arg_UNPARSED_ARGUMENTS}")
  elseif(NOT DEFINED arg_MODEL)
    message(FATAL_ERROR "onnx_prism_compile(${target}) needs MODEL <file>")
  endif()
  if(NOT DEFINED arg_OUTPUT)
    set(arg_OUTPUT "${target}.vmfb")
  endif()
  cmake_path(ABSOLUTE_PATH arg_MODEL NORMALIZE)
  cmake_path(ABSOLUTE_PATH arg_OUTPUT BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" NORMALIZE)
  cmake_path(GET arg_OUTPUT PARENT_PATH folder)

  set(options "")
  set(sources "${arg_MODEL}" "${ONNX_PRISM_EXECUTABLE}" ${arg_DEPENDS})
  foreach(data "${arg_MODEL}.data" "${arg_MODEL}_data")
    if(EXISTS "${data}")
      list(APPEND sources "${data}")
    endif()
  endforeach()
  if(DEFINED arg_DEVICE)
    list(APPEND options "--device=${arg_DEVICE}")
  endif()
  if(DEFINED arg_ARCH)
    list(APPEND options "--arch=${arg_ARCH}")
  endif()
  if(arg_VERIFY)
    list(APPEND options --verify)
  endif()
  if(DEFINED arg_INPUTS)
    cmake_path(ABSOLUTE_PATH arg_INPUTS NORMALIZE)
    list(APPEND options "--inputs=${arg_INPUTS}")
    list(APPEND sources "${arg_INPUTS}")
  endif()

  add_custom_command(
    OUTPUT "${arg_OUTPUT}"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND "${ONNX_PRISM_EXECUTABLE}" compile "${arg_MODEL}" -o "${arg_OUTPUT}" ${options}
    DEPENDS ${sources}
    COMMENT "Compiling ${arg_MODEL}"
    VERBATIM)
  add_custom_target(${target} ALL DEPENDS "${arg_OUTPUT}")
  set_target_properties(${target} PROPERTIES
    ONNX_PRISM_MODULE "${arg_OUTPUT}"
    ADDITIONAL_CLEAN_FILES "${arg_OUTPUT}.irpa")
endfunction()
