// RUN: onnx-prism-opt --recompose-onnx=explain=true --split-input-file --verify-diagnostics %s | FileCheck %s

// CHECK-COUNT-5: onnx.ReduceSum
// CHECK:         onnx.NegativeLogLikelihoodLoss
func.func @reversed(%dy: tensor<4x4xf32>, %y: tensor<4x4xf32>, %z: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %axes = onnx.Constant dense<1> : tensor<1xi64>
  %p = "onnx.Mul"(%y, %dy) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %s = "onnx.ReduceSum"(%p, %axes) : (tensor<4x4xf32>, tensor<1xi64>) -> tensor<4x1xf32>
  %q = "onnx.Mul"(%y, %s) : (tensor<4x4xf32>, tensor<4x1xf32>) -> tensor<4x4xf32>
  // expected-remark @+1 {{not fused into SoftmaxGrad: the operands of its Sub are reversed}}
  %r = "onnx.Sub"(%q, %p) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %r : tensor<4x4xf32>
}

// -----

func.func @different_y(%dy: tensor<4x4xf32>, %y: tensor<4x4xf32>, %z: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %axes = onnx.Constant dense<1> : tensor<1xi64>
  %p = "onnx.Mul"(%y, %dy) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %s = "onnx.ReduceSum"(%p, %axes) : (tensor<4x4xf32>, tensor<1xi64>) -> tensor<4x1xf32>
  %q = "onnx.Mul"(%z, %s) : (tensor<4x4xf32>, tensor<4x1xf32>) -> tensor<4x4xf32>
  // expected-remark @+1 {{not fused into SoftmaxGrad: two different values stand for Y}}
  %r = "onnx.Sub"(%p, %q) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %r : tensor<4x4xf32>
}

// -----

func.func @dropped_axis(%dy: tensor<4x4xf32>, %y: tensor<4x4xf32>, %z: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %axes = onnx.Constant dense<1> : tensor<1xi64>
  %p = "onnx.Mul"(%y, %dy) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %s = "onnx.ReduceSum"(%p, %axes) {keepdims = 0 : si64} : (tensor<4x4xf32>, tensor<1xi64>) -> tensor<4xf32>
  %q = "onnx.Mul"(%y, %s) : (tensor<4x4xf32>, tensor<4xf32>) -> tensor<4x4xf32>
  // expected-remark @+1 {{not fused into SoftmaxGrad: its ReduceSum has keepdims=0}}
  %r = "onnx.Sub"(%p, %q) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %r : tensor<4x4xf32>
}

// -----

func.func @two_axes(%dy: tensor<4x4xf32>, %y: tensor<4x4xf32>, %z: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %axes = onnx.Constant dense<[0, 1]> : tensor<2xi64>
  %p = "onnx.Mul"(%y, %dy) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %s = "onnx.ReduceSum"(%p, %axes) : (tensor<4x4xf32>, tensor<2xi64>) -> tensor<1x1xf32>
  %q = "onnx.Mul"(%y, %s) : (tensor<4x4xf32>, tensor<1x1xf32>) -> tensor<4x4xf32>
  // expected-remark @+1 {{not fused into SoftmaxGrad: it sums over 2 axes, not one}}
  %r = "onnx.Sub"(%p, %q) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %r : tensor<4x4xf32>
}

// -----

func.func @another_user(%dy: tensor<4x4xf32>, %y: tensor<4x4xf32>, %z: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %axes = onnx.Constant dense<1> : tensor<1xi64>
  %p = "onnx.Mul"(%y, %dy) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %s = "onnx.ReduceSum"(%p, %axes) : (tensor<4x4xf32>, tensor<1xi64>) -> tensor<4x1xf32>
  %q = "onnx.Mul"(%y, %s) : (tensor<4x4xf32>, tensor<4x1xf32>) -> tensor<4x4xf32>
  // expected-remark @+1 {{not fused into SoftmaxGrad: the result of its Mul is also used by 'onnx.Neg' op}}
  %r = "onnx.Sub"(%p, %q) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %n = "onnx.Neg"(%p) : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return %r, %n : tensor<4x4xf32>, tensor<4x4xf32>
}

// -----

func.func @softmax_over_the_batch(%x: tensor<4x4xf32>, %t: tensor<4xi64>) -> tensor<f32> {
  %p = "onnx.LogSoftmax"(%x) {axis = 0 : si64} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  // expected-remark @+1 {{not fused into SoftmaxCrossEntropyLoss: it has LogSoftmax<axis=0> in place of LogSoftmax<axis=1>}}
  %r = "onnx.NegativeLogLikelihoodLoss"(%p, %t) : (tensor<4x4xf32>, tensor<4xi64>) -> tensor<f32>
  return %r : tensor<f32>
}
