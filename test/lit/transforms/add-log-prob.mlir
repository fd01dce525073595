// RUN: onnx-prism-opt --add-log-prob --split-input-file %s | FileCheck %s

// CHECK-LABEL: @lacks_it
// CHECK: [[LOSS:%[0-9]+]]:2 = "onnx.SoftmaxCrossEntropyLoss"
// CHECK-SAME: {ignore_index = 0 : si64, onnx_node_name = "loss"}
// CHECK-SAME: -> (tensor<f32>, tensor<?x5xf32>)
// CHECK-NEXT: onnx.Return [[LOSS]]#0 : tensor<f32>
func.func @lacks_it(%x: tensor<?x5xf32>, %t: tensor<?xi64>) -> tensor<f32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %scores = "onnx.Relu"(%x) : (tensor<?x5xf32>) -> tensor<*xf32>
  %loss, %absent = "onnx.SoftmaxCrossEntropyLoss"(%scores, %t, %none) {ignore_index = 0 : si64, onnx_node_name = "loss"}
      : (tensor<*xf32>, tensor<?xi64>, none) -> (tensor<f32>, none)
  onnx.Return %loss : tensor<f32>
}

// -----

// CHECK-LABEL: @has_it
// CHECK: "onnx.SoftmaxCrossEntropyLoss"{{.*}} -> (tensor<f32>, tensor<2x5xf32>)
// CHECK-NEXT: onnx.Return %{{.*}}#1 : tensor<2x5xf32>
func.func @has_it(%x: tensor<2x5xf32>, %t: tensor<2xi64>) -> tensor<2x5xf32> {
  %loss, %log_prob = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) : (tensor<2x5xf32>, tensor<2xi64>) -> (tensor<f32>, tensor<2x5xf32>)
  onnx.Return %log_prob : tensor<2x5xf32>
}
