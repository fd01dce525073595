// RUN: onnx-prism-opt --decompose-onnx="loss-form=gather" --split-input-file %s > %t
// RUN: FileCheck %s < %t
// RUN: not grep -E 'Loss|OneHot|Einsum' %t

// CHECK-LABEL: func.func @weighted_mean
// CHECK:       %[[LOG_PROB:.*]] = "onnx.LogSoftmax"(%arg0)
// CHECK:       %[[INDEX:.*]] = "onnx.Where"(%[[COUNTED:.*]], %arg1,
// CHECK:       %[[COLUMN:.*]] = "onnx.Unsqueeze"(%[[INDEX]],
// CHECK:       "onnx.GatherElements"(%[[LOG_PROB]], %[[COLUMN]]) {axis = 1 : si64}
// CHECK-NOT:   -> tensor<?x128x
// CHECK:       %[[CLASS_WEIGHT:.*]] = "onnx.Gather"(%arg2, %[[INDEX]])
// CHECK:       %[[WEIGHT:.*]] = "onnx.Where"(%[[COUNTED]], %[[CLASS_WEIGHT]],
// CHECK:       %[[DIVISOR:.*]] = "onnx.ReduceSum"(%[[WEIGHT]],
// CHECK:       %[[MEAN:.*]] = "onnx.Div"(%{{.*}}, %[[DIVISOR]])
// CHECK-NEXT:  return %[[MEAN]]
func.func @weighted_mean(%x: tensor<?x128xf32>, %t: tensor<?xi64>, %w: tensor<128xf32>) -> tensor<f32> {
  %loss = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) {ignore_index = -100 : si64} : (tensor<?x128xf32>, tensor<?xi64>, tensor<128xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// CHECK-LABEL: func.func @sum
// CHECK:       "onnx.GatherElements"(%arg0,
// CHECK:       %[[TOTAL:.*]] = "onnx.ReduceSum"{{.*}} -> tensor<f64>
// CHECK-NEXT:  return %[[TOTAL]]
func.func @sum(%x: tensor<?x?xf64>, %t: tensor<?xi64>) -> tensor<f64> {
  %loss = "onnx.NegativeLogLikelihoodLoss"(%x, %t) {reduction = "sum"} : (tensor<?x?xf64>, tensor<?xi64>) -> tensor<f64>
  return %loss : tensor<f64>
}

// -----

// CHECK-LABEL: func.func @none
// CHECK:       "onnx.GatherElements"{{.*}} -> tensor<2x1x3x4xf32>
// CHECK-NOT:   onnx.ReduceSum
// CHECK:       return
func.func @none(%x: tensor<2x5x3x4xf32>, %t: tensor<2x3x4xi64>) -> tensor<2x3x4xf32> {
  %loss = "onnx.NegativeLogLikelihoodLoss"(%x, %t) {reduction = "none"} : (tensor<2x5x3x4xf32>, tensor<2x3x4xi64>) -> tensor<2x3x4xf32>
  return %loss : tensor<2x3x4xf32>
}
