// RUN: onnx-prism-opt --open-flex-attention %s | FileCheck %s

// CHECK-NOT: FlexAttention"(
// CHECK: "onnx.MatMul"
// CHECK: "onnx.Tanh"
// CHECK: "onnx.Softmax"
func.func @main_graph(%q: tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32> {
  %y = "onnx.FlexAttention"(%q, %q, %q) ({
  ^bb0(%scores: tensor<1x2x3x3xf32>):
  %capped = "onnx.Tanh"(%scores) : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  onnx.Yield %capped : tensor<1x2x3x3xf32>
  }) {prism.regions = ["score_mod"]} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  onnx.Return %y : tensor<1x2x3x4xf32>
}
