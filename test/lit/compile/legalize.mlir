// RUN: onnx-prism-opt --convert-to-newest-opset %s | FileCheck %s --check-prefix=OPSET
// RUN: onnx-prism-opt --legalize-for-device %s | FileCheck %s --check-prefix=CPU
// RUN: onnx-prism-opt --legalize-for-device=device=vulkan %s | FileCheck %s --check-prefix=GPU

// OPSET: ai.onnx = 29
// OPSET: "onnx.Gemm"
// OPSET: "onnx.Softmax"{{.*}}axis = 1
// CPU-NOT: Gemm
// CPU: "onnx.MatMul"
// CPU: "onnx.Softmax"
// GPU: "onnx.MatMul"
// GPU-NOT: "onnx.Softmax"
// GPU: "onnx.Exp"
func.func @main_graph(%a: tensor<?x4xf32>, %b: tensor<4x8xf32>, %c: tensor<8xf32>) -> tensor<?x8xf32> {
  %0 = "onnx.Gemm"(%a, %b, %c) : (tensor<?x4xf32>, tensor<4x8xf32>, tensor<8xf32>) -> tensor<?x8xf32>
  %1 = "onnx.SoftmaxV11"(%0) : (tensor<?x8xf32>) -> tensor<?x8xf32>
  onnx.Return %1 : tensor<?x8xf32>
}
