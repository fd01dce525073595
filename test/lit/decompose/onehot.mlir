// RUN: onnx-prism-opt --decompose-onnx --split-input-file %s > %t
// RUN: FileCheck %s < %t
// RUN: not grep Loss %t
// RUN: onnx-prism-opt --decompose --split-input-file %s | diff - %t
// RUN: onnx-prism-opt --decompose-onnx=loss-form=onehot --split-input-file %s | diff - %t

// CHECK-LABEL: func.func @weighted_mean
// CHECK-NOT:   onnx.Gather
// CHECK:       %[[LOG_PROB:.*]] = "onnx.LogSoftmax"(%arg0) {axis = 1 : si64}
// CHECK:       %[[IGNORE:.*]] = onnx.Constant dense<-100> : tensor<i64>
// CHECK:       %[[IGNORED:.*]] = "onnx.Equal"(%arg1, %[[IGNORE]])
// CHECK:       %[[KEPT:.*]] = "onnx.Not"(%[[IGNORED]])
// CHECK:       %[[COUNTED:.*]] = "onnx.And"(%{{.*}}, %[[KEPT]])
// CHECK:       %[[INDEX:.*]] = "onnx.Where"(%[[COUNTED]], %arg1,
// CHECK:       %[[HOT:.*]] = "onnx.OneHot"(%[[INDEX]], {{.*}} -> tensor<?x128xf32>
// CHECK:       "onnx.Where"(%{{.*}}, %[[LOG_PROB]],
// CHECK:       %[[CLASS_WEIGHT:.*]] = "onnx.Einsum"(%[[HOT]], %arg2) {equation = "nc,c->n"}
// CHECK:       %[[WEIGHT:.*]] = "onnx.Where"(%[[COUNTED]], %[[CLASS_WEIGHT]],
// CHECK:       %[[PRODUCT:.*]] = "onnx.Mul"(%{{.*}}, %[[WEIGHT]])
// CHECK:       %[[LOSSES:.*]] = "onnx.Where"(%[[COUNTED]], %[[PRODUCT]],
// CHECK:       %[[TOTAL:.*]] = "onnx.ReduceSum"(%[[LOSSES]],
// CHECK:       %[[DIVISOR:.*]] = "onnx.ReduceSum"(%[[WEIGHT]],
// CHECK:       %[[MEAN:.*]] = "onnx.Div"(%[[TOTAL]], %[[DIVISOR]])
// CHECK-NEXT:  onnx.Return %[[MEAN]]
func.func @weighted_mean(%x: tensor<?x128xf32>, %t: tensor<?xi64>, %w: tensor<128xf32>) -> tensor<f32> {
  %loss, %none = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) {ignore_index = -100 : si64} : (tensor<?x128xf32>, tensor<?xi64>, tensor<128xf32>) -> (tensor<f32>, none)
  onnx.Return %loss : tensor<f32>
}

// -----

// CHECK-LABEL: func.func @sum_with_log_prob
// CHECK:       %[[LOG_PROB:.*]] = "onnx.LogSoftmax"(%arg0)
// CHECK-NOT:   onnx.Equal
// CHECK:       "onnx.OneHot"{{.*}} -> tensor<2x5x3xf32>
// CHECK-NOT:   onnx.Einsum
// CHECK:       "onnx.Mul"
// CHECK:       %[[TOTAL:.*]] = "onnx.ReduceSum"{{.*}} -> tensor<f32>
// CHECK-NEXT:  onnx.Return %[[TOTAL]], %[[LOG_PROB]]
func.func @sum_with_log_prob(%x: tensor<2x5x3xf32>, %t: tensor<2x3xi64>) -> (tensor<f32>, tensor<2x5x3xf32>) {
  %none = "onnx.NoValue"() {value} : () -> none
  %r:2 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %none) <{reduction = "sum"}> : (tensor<2x5x3xf32>, tensor<2x3xi64>, none) -> (tensor<f32>, tensor<2x5x3xf32>)
  onnx.Return %r#0, %r#1 : tensor<f32>, tensor<2x5x3xf32>
}

// -----

// CHECK-LABEL: func.func @none_in_half_precision
// CHECK:       "onnx.Cast"(%arg0) {to = f32}
// CHECK-NOT:   onnx.LogSoftmax
// CHECK:       "onnx.Cast"(%arg1) {to = i64}
// CHECK:       %[[PRODUCT:.*]] = "onnx.Mul"{{.*}} -> tensor<4xf32>
// CHECK:       %[[LOSSES:.*]] = "onnx.Where"(%{{.*}}, %[[PRODUCT]],
// CHECK-NEXT:  %[[HALF:.*]] = "onnx.Cast"(%[[LOSSES]]) {to = f16}
// CHECK-NEXT:  return %[[HALF]]
func.func @none_in_half_precision(%x: tensor<4x5xf16>, %t: tensor<4xi32>) -> tensor<4xf16> {
  %loss = "onnx.NegativeLogLikelihoodLoss"(%x, %t) {reduction = "none"} : (tensor<4x5xf16>, tensor<4xi32>) -> tensor<4xf16>
  return %loss : tensor<4xf16>
}

// -----

// CHECK-LABEL: func.func @unknown_rank
// CHECK:       "onnx.Shape"
// CHECK:       %[[CLASSES:.*]] = "onnx.Gather"
// CHECK:       "onnx.OneHot"(%{{.*}}, %[[CLASSES]],
// CHECK:       equation = "nc...,c->n..."
func.func @unknown_rank(%x: tensor<*xf32>, %t: tensor<*xi64>, %w: tensor<?xf32>) -> tensor<*xf32> {
  %loss = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) : (tensor<*xf32>, tensor<*xi64>, tensor<?xf32>) -> tensor<*xf32>
  return %loss : tensor<*xf32>
}

// -----

// In opset 12, LogSoftmax spans all later axes too, and ReduceSum's axes are an attribute.
// CHECK-LABEL: func.func @opset_12
// CHECK:       "onnx.Transpose"(%arg0) {perm = [0, 2, 1]}
// CHECK-NEXT:  "onnx.LogSoftmax"(%{{.*}}) {axis = 2 : si64}
// CHECK:       "onnx.ReduceSumV11"(%{{.*}}) {axes = [1], keepdims = 0 : si64}
module attributes {prism.opsets = {ai.onnx = 12}} {
  func.func @opset_12(%x: tensor<2x5x3xf32>, %t: tensor<2x3xi64>) -> tensor<f32> {
    %loss = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) : (tensor<2x5x3xf32>, tensor<2x3xi64>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}
