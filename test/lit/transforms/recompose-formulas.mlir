// RUN: onnx-prism-opt --recompose-onnx --split-input-file %s | FileCheck %s

// CHECK-LABEL: func.func @softmax_gradient
// CHECK-NEXT:  "onnx.Custom"(%arg0, %arg1) {axis = 2 : si64, domain_name = "com.microsoft", function_name = "SoftmaxGrad"}
// CHECK-NEXT:  return
func.func @softmax_gradient(%dy: tensor<?x3x4xf32>, %y: tensor<?x3x4xf32>) -> tensor<?x3x4xf32> {
  %axes = onnx.Constant dense<-1> : tensor<1xi64>
  %p = "onnx.Mul"(%y, %dy) : (tensor<?x3x4xf32>, tensor<?x3x4xf32>) -> tensor<?x3x4xf32>
  %s = "onnx.ReduceSum"(%p, %axes) : (tensor<?x3x4xf32>, tensor<1xi64>) -> tensor<?x3x1xf32>
  %q = "onnx.Mul"(%s, %y) : (tensor<?x3x1xf32>, tensor<?x3x4xf32>) -> tensor<?x3x4xf32>
  %r = "onnx.Sub"(%p, %q) : (tensor<?x3x4xf32>, tensor<?x3x4xf32>) -> tensor<?x3x4xf32>
  return %r : tensor<?x3x4xf32>
}

// -----

// The plain operator would sum over axes 1 and 2.
// CHECK-LABEL: func.func @inner_axis_as_an_attribute
// CHECK-NEXT:  "onnx.Custom"(%arg0, %arg1) {axis = 1 : si64, domain_name = "com.microsoft", function_name = "SoftmaxGrad_13"}
// CHECK-NEXT:  return
func.func @inner_axis_as_an_attribute(%dy: tensor<?x3x4xf32>, %y: tensor<?x3x4xf32>) -> tensor<?x3x4xf32> {
  %p = "onnx.Mul"(%dy, %y) : (tensor<?x3x4xf32>, tensor<?x3x4xf32>) -> tensor<?x3x4xf32>
  %s = "onnx.ReduceSumV11"(%p) {axes = [1]} : (tensor<?x3x4xf32>) -> tensor<?x1x4xf32>
  %q = "onnx.Mul"(%y, %s) : (tensor<?x3x4xf32>, tensor<?x1x4xf32>) -> tensor<?x3x4xf32>
  %r = "onnx.Sub"(%p, %q) : (tensor<?x3x4xf32>, tensor<?x3x4xf32>) -> tensor<?x3x4xf32>
  return %r : tensor<?x3x4xf32>
}

// -----

// CHECK-LABEL: func.func @log_softmax_gradient
// CHECK-NEXT:  "onnx.Custom"(%arg0, %arg1) {axis = 1 : si64, domain_name = "com.microsoft", function_name = "LogSoftmaxGrad"}
// CHECK-NEXT:  return
func.func @log_softmax_gradient(%dy: tensor<?x4xf32>, %y: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %axes = onnx.Constant dense<1> : tensor<1xi64>
  %p = "onnx.Exp"(%y) : (tensor<?x4xf32>) -> tensor<?x4xf32>
  %s = "onnx.ReduceSum"(%dy, %axes) : (tensor<?x4xf32>, tensor<1xi64>) -> tensor<?x1xf32>
  %q = "onnx.Mul"(%p, %s) : (tensor<?x4xf32>, tensor<?x1xf32>) -> tensor<?x4xf32>
  %r = "onnx.Sub"(%dy, %q) : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %r : tensor<?x4xf32>
}

// -----

// CHECK-LABEL: func.func @loss
// CHECK-NEXT:  onnx.NoValue
// CHECK-NEXT:  "onnx.SoftmaxCrossEntropyLoss"(%arg0, %arg1{{.*}}) {ignore_index = 0 : si64, reduction = "sum"}
// CHECK-NEXT:  return
func.func @loss(%x: tensor<?x4xf32>, %t: tensor<?xi64>) -> tensor<f32> {
  %p = "onnx.LogSoftmax"(%x) {axis = -1 : si64} : (tensor<?x4xf32>) -> tensor<?x4xf32>
  %r = "onnx.NegativeLogLikelihoodLoss"(%p, %t) {ignore_index = 0 : si64, reduction = "sum"} : (tensor<?x4xf32>, tensor<?xi64>) -> tensor<f32>
  return %r : tensor<f32>
}

// -----

// CHECK-LABEL: func.func @gelu
// CHECK-NEXT:  "onnx.Gelu"(%arg0)
// CHECK-NEXT:  return
func.func @gelu(%x: tensor<?xf32>) -> tensor<?xf32> {
  %root = onnx.Constant dense<1.41421354> : tensor<f32>
  %one = onnx.Constant dense<1.0> : tensor<f32>
  %half = onnx.Constant dense<0.5> : tensor<f32>
  %a = "onnx.Div"(%x, %root) : (tensor<?xf32>, tensor<f32>) -> tensor<?xf32>
  %b = "onnx.Erf"(%a) : (tensor<?xf32>) -> tensor<?xf32>
  %c = "onnx.Add"(%b, %one) : (tensor<?xf32>, tensor<f32>) -> tensor<?xf32>
  %d = "onnx.Mul"(%x, %c) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  %r = "onnx.Mul"(%d, %half) : (tensor<?xf32>, tensor<f32>) -> tensor<?xf32>
  return %r : tensor<?xf32>
}
