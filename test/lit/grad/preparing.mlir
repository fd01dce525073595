// RUN: onnx-prism-opt --stabilize --absorb-transposes %s | FileCheck %s

// CHECK: "onnx.Gemm"(%arg1, %arg0, {{.*}}transA = 1 : si64, transB = 1
// CHECK-NOT: Transpose
// CHECK: "onnx.LogSoftmax"
// CHECK-NOT: "onnx.Log"
func.func @main_graph(%a: tensor<2x4xf32>, %b: tensor<4x3xf32>) -> tensor<3x2xf32> {
  %0 = "onnx.Gemm"(%a, %b) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %1 = "onnx.Transpose"(%0) : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %2 = "onnx.Softmax"(%1) : (tensor<3x2xf32>) -> tensor<3x2xf32>
  %3 = "onnx.Log"(%2) : (tensor<3x2xf32>) -> tensor<3x2xf32>
  onnx.Return %3 : tensor<3x2xf32>
}
