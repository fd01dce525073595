// RUN: onnx-prism-opt --select-kernels=arch=x86-64-v3 --split-input-file %s | FileCheck %s

// CHECK: "onnx.Transpose"(%arg0){{.*}}perm = [0, 2, 3, 1]
// CHECK: "prism.convolution"{{.*}}layout = "channels_last", maps = 16{{.*}}tensor<1x1x9x16x16xf32>)
// CHECK-NEXT: "onnx.Transpose"{{.*}}perm = [0, 3, 1, 2]
func.func @main_graph(%x: tensor<?x16x?x?xf32>, %w: tensor<16x16x3x3xf32>) -> tensor<?x16x?x?xf32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %y = "onnx.Conv"(%x, %w, %none) {group = 1 : si64} : (tensor<?x16x?x?xf32>, tensor<16x16x3x3xf32>, none) -> tensor<?x16x?x?xf32>
  onnx.Return %y : tensor<?x16x?x?xf32>
}

// -----

// The cheapest kernel that takes a call gets it.
// CHECK: "prism.depthwise"{{.*}}taps = [3, 3]
func.func @main_graph(%x: tensor<?x16x?x?xf32>, %w: tensor<16x1x3x3xf32>) -> tensor<?x16x?x?xf32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %y = "onnx.Conv"(%x, %w, %none) {group = 16 : si64} : (tensor<?x16x?x?xf32>, tensor<16x1x3x3xf32>, none) -> tensor<?x16x?x?xf32>
  onnx.Return %y : tensor<?x16x?x?xf32>
}

// -----

// One kernel's rule may need another.
// CHECK: "prism.patches"
// CHECK: "prism.matmul"
func.func @main_graph(%x: tensor<?x16x?x?xf32>, %w: tensor<16x16x?x?xf32>) -> tensor<?x16x?x?xf32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %y = "onnx.Conv"(%x, %w, %none) {group = 1 : si64} : (tensor<?x16x?x?xf32>, tensor<16x16x?x?xf32>, none) -> tensor<?x16x?x?xf32>
  onnx.Return %y : tensor<?x16x?x?xf32>
}

// -----

// CHECK: "onnx.MatMul"
func.func @main_graph(%a: tensor<4x4xi32>) -> tensor<4x4xi32> {
  %y = "onnx.MatMul"(%a, %a) : (tensor<4x4xi32>, tensor<4x4xi32>) -> tensor<4x4xi32>
  onnx.Return %y : tensor<4x4xi32>
}

// -----

// CHECK-NOT: Expand
// CHECK: "prism.scatter_rows"(%arg0, %arg1, %arg2,
func.func @main_graph(%table: tensor<9x4xf32>, %ids: tensor<2x1xi64>, %rows: tensor<2x4xf32>) -> tensor<9x4xf32> {
  %shape = onnx.Constant dense<[2, 4]> : tensor<2xi64>
  %all = "onnx.Expand"(%ids, %shape) : (tensor<2x1xi64>, tensor<2xi64>) -> tensor<2x4xi64>
  %y = "onnx.ScatterElements"(%table, %all, %rows) {reduction = "add"} : (tensor<9x4xf32>, tensor<2x4xi64>, tensor<2x4xf32>) -> tensor<9x4xf32>
  onnx.Return %y : tensor<9x4xf32>
}
