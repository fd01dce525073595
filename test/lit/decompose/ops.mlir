// RUN: onnx-prism-opt --decompose-onnx %s | FileCheck %s --check-prefix=PLAIN
// RUN: onnx-prism-opt --decompose-onnx="ops=LogSoftmax,SoftmaxCrossEntropyLoss loss-form=gather" %s | FileCheck %s

// PLAIN:     "onnx.Softplus"
// PLAIN:     "onnx.LogSoftmax"

// CHECK:     "onnx.Softplus"
// CHECK-NOT: onnx.LogSoftmax
// CHECK:     "onnx.ReduceMax"
// CHECK:     "onnx.Exp"
// CHECK-NOT: Loss
func.func @main_graph(%x: tensor<4x5xf32>, %t: tensor<4xi64>) -> tensor<f32> {
  %scores = "onnx.Softplus"(%x) : (tensor<4x5xf32>) -> tensor<*xf32>
  %loss = "onnx.SoftmaxCrossEntropyLoss"(%scores, %t) : (tensor<*xf32>, tensor<4xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
