// RUN: onnx-prism-opt --shape-inference --split-input-file --verify-diagnostics %s | FileCheck %s

// CHECK-LABEL: func.func @through_shape_arithmetic
// CHECK-SAME:  -> tensor<?x6xf32>
// CHECK:       "onnx.Shape"{{.*}} -> tensor<2xi64>
// CHECK:       "onnx.Reshape"{{.*}} -> tensor<?x6xf32>
func.func @through_shape_arithmetic(%x: tensor<?x2x3xf32>, %like: tensor<?x6xf32>) -> tensor<*xf32> {
  %shape = "onnx.Shape"(%like) : (tensor<?x6xf32>) -> tensor<*xi64>
  %y = "onnx.Reshape"(%x, %shape) : (tensor<?x2x3xf32>, tensor<*xi64>) -> tensor<*xf32>
  return %y : tensor<*xf32>
}

// -----

// CHECK-LABEL: func.func @into_subgraphs
// CHECK:         "onnx.Transpose"{{.*}} -> tensor<3x2xf32>
// CHECK:       }) : (tensor<i1>) -> tensor<?x?xf32>
func.func @into_subgraphs(%c: tensor<i1>, %x: tensor<2x3xf32>) -> tensor<*xf32> {
  %y = "onnx.If"(%c) ({
    %a = "onnx.Transpose"(%x) : (tensor<2x3xf32>) -> tensor<*xf32>
    onnx.Yield %a : tensor<*xf32>
  }, {
    onnx.Yield %x : tensor<2x3xf32>
  }) : (tensor<i1>) -> tensor<*xf32>
  onnx.Return %y : tensor<*xf32>
}

// -----

// CHECK-LABEL: func.func @loss
// CHECK:       -> (tensor<4x7xf32>, tensor<4x5x7xf32>)
func.func @loss(%x: tensor<4x5x7xf32>, %t: tensor<4x7xi64>) -> (tensor<*xf32>, tensor<*xf32>) {
  %r:2 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) {reduction = "none"} : (tensor<4x5x7xf32>, tensor<4x7xi64>) -> (tensor<*xf32>, tensor<*xf32>)
  return %r#0, %r#1 : tensor<*xf32>, tensor<*xf32>
}

// -----

func.func @mismatch(%x: tensor<2x3xf32>) -> tensor<*xf32> {
  // expected-error @+1 {{'onnx.MatMul' op: Incompatible dimensions}}
  %y = "onnx.MatMul"(%x, %x) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<*xf32>
  return %y : tensor<*xf32>
}
