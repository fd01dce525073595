// RUN: onnx-prism-opt --simplify --split-input-file %s | FileCheck %s

// CHECK-NOT: onnx.Pad
// CHECK: "onnx.Conv"(%arg0, {{.*}}pads = [2, 3]
func.func @main_graph(%x: tensor<?x4x8xf32>, %w: tensor<4x4x3xf32>) -> tensor<?x4x11xf32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %pads = onnx.Constant dense<[0, 0, 1, 0, 0, 2]> : tensor<6xi64>
  %padded = "onnx.Pad"(%x, %pads, %none, %none) : (tensor<?x4x8xf32>, tensor<6xi64>, none, none) -> tensor<?x4x11xf32>
  %y = "onnx.Conv"(%padded, %w, %none) {pads = [1, 1]} : (tensor<?x4x11xf32>, tensor<4x4x3xf32>, none) -> tensor<?x4x11xf32>
  onnx.Return %y : tensor<?x4x11xf32>
}

// -----

// The size is read from the input, so that a fusion may do away with the tensor between.
// CHECK: "onnx.Shape"(%arg0)
// CHECK-NOT: onnx.Mul
func.func @main_graph(%x: tensor<?x4x8xf32>) -> (tensor<3xi64>, tensor<?x4x8xf32>) {
  %one = onnx.Constant dense<1.0> : tensor<f32>
  %between = "onnx.Exp"(%x) : (tensor<?x4x8xf32>) -> tensor<?x4x8xf32>
  %shape = "onnx.Shape"(%between) : (tensor<?x4x8xf32>) -> tensor<3xi64>
  %same = "onnx.Mul"(%between, %one) : (tensor<?x4x8xf32>, tensor<f32>) -> tensor<?x4x8xf32>
  %y = "onnx.Relu"(%same) : (tensor<?x4x8xf32>) -> tensor<?x4x8xf32>
  onnx.Return %shape, %y : tensor<3xi64>, tensor<?x4x8xf32>
}
