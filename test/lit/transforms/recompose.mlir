// RUN: onnx-prism-opt --decompose-onnx=loss-form=onehot --recompose-onnx --canonicalize %s | FileCheck %s
// RUN: onnx-prism-opt --decompose-onnx=loss-form=gather --canonicalize --recompose-onnx %s | FileCheck %s

// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT:  %[[R:.*]]:2 = "onnx.SoftmaxCrossEntropyLoss"(%arg0, %arg1, %arg2) {ignore_index = 255 : si64, onnx_node_name = "head", reduction = "sum"}
// CHECK-NEXT:  return %[[R]]#0, %[[R]]#1
func.func @main_graph(%x: tensor<?x?x3xf16>, %t: tensor<?x3xi32>, %w: tensor<?xf16>) -> (tensor<f16>, tensor<?x?x3xf16>) {
  %r:2 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) {ignore_index = 255 : si64, onnx_node_name = "head", reduction = "sum"} : (tensor<?x?x3xf16>, tensor<?x3xi32>, tensor<?xf16>) -> (tensor<f16>, tensor<?x?x3xf16>)
  return %r#0, %r#1 : tensor<f16>, tensor<?x?x3xf16>
}
