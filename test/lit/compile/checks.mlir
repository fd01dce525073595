// RUN: onnx-prism-opt --reinfer-shapes --check-compilable --insert-checks --split-input-file --verify-diagnostics %s \
// RUN:   | FileCheck %s

// CHECK: "onnx.Relu"(%arg0) : (tensor<?xf32>) -> tensor<?xf32>
func.func @main_graph(%x: tensor<?xf32>) -> tensor<5xf32> {
  %y = "onnx.Relu"(%x) : (tensor<?xf32>) -> tensor<5xf32>
  onnx.Return %y : tensor<5xf32>
}

// -----

// CHECK: "prism.check_sizes"(%arg0)
// CHECK-NEXT: "onnx.HannWindow"
func.func @main_graph(%n: tensor<i64>) -> tensor<?xf32> {
  %y = "onnx.HannWindow"(%n) : (tensor<i64>) -> tensor<?xf32>
  onnx.Return %y : tensor<?xf32>
}

// -----

func.func @main_graph(%x: tensor<2xf32>) -> tensor<2xf32> {
  // expected-error @+1 {{it has no lowering and no rule}}
  %y = "onnx.Custom"(%x) {function_name = "Mystery", domain_name = "local"} : (tensor<2xf32>) -> tensor<2xf32>
  onnx.Return %y : tensor<2xf32>
}

// -----

func.func @main_graph(%x: tensor<2xf32>) -> tensor<2xf32> {
  // expected-error @+1 {{cannot be compiled}}
  %y = "prism.softmax"(%x) {axis = 7 : si64, is_log = 0 : si64} : (tensor<2xf32>) -> tensor<2xf32>
  onnx.Return %y : tensor<2xf32>
}
