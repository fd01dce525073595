// RUN: onnx-prism-opt --decompose-onnx=ops=LayerNormalization,RMSNormalization --recompose-onnx %s | FileCheck %s
// RUN: onnx-prism-opt --decompose-onnx=ops=LayerNormalization,RMSNormalization --recompose-onnx=ops=RMSNormalization %s | FileCheck %s --check-prefix=ONE
// RUN: not onnx-prism-opt --recompose-onnx=ops=Gleu %s 2>&1 | FileCheck %s --check-prefix=TYPO

// CHECK-LABEL: func.func @main_graph
// CHECK:       %[[L:[0-9]+]]{{.*}} = "onnx.LayerNormalization"(%arg0, %arg1, %arg2) {axis = -1 : si64, epsilon = 2.500000e-01 : f32
// CHECK-NEXT:  "onnx.RMSNormalization"(%[[L]]{{.*}}, %arg1) {axis = -1 : si64, epsilon = 5.000000e-01 : f32
// CHECK-NEXT:  return
// ONE-NOT:     onnx.LayerNormalization
// ONE:         onnx.RMSNormalization
// TYPO:        there is no fusion for 'Gleu'; did you mean 'Gelu'?
func.func @main_graph(%x: tensor<?x4xf16>, %w: tensor<4xf16>, %b: tensor<4xf16>) -> tensor<?x4xf16> {
  %l:3 = "onnx.LayerNormalization"(%x, %w, %b) {epsilon = 0.25 : f32} : (tensor<?x4xf16>, tensor<4xf16>, tensor<4xf16>) -> (tensor<?x4xf16>, none, none)
  %r = "onnx.RMSNormalization"(%l#0, %w) {epsilon = 0.5 : f32} : (tensor<?x4xf16>, tensor<4xf16>) -> tensor<?x4xf16>
  return %r : tensor<?x4xf16>
}
