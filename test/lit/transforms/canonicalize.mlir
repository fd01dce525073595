// RUN: onnx-prism-opt --canonicalize --split-input-file %s | FileCheck %s

// CHECK-LABEL: func.func @common_and_dead
// CHECK-NEXT:  %[[A:.*]] = "onnx.Softmax"(%arg0) {axis = 0 : si64, onnx_node_name = "a"}
// CHECK-NEXT:  %[[C:.*]] = "onnx.Softmax"(%arg0) {axis = 1 : si64}
// CHECK-NEXT:  %[[SUM:.*]] = "onnx.Sum"(%[[A]], %[[A]], %[[C]])
// CHECK-NEXT:  return %[[SUM]]
!t = tensor<2x2xf32>
func.func @common_and_dead(%x: !t) -> !t {
  %same = "onnx.Identity"(%x) : (!t) -> !t
  %also = "onnx.Cast"(%same) {to = f32} : (!t) -> !t
  %a = "onnx.Softmax"(%x) {axis = 0 : si64, onnx_node_name = "a"} : (!t) -> !t
  %b = "onnx.Softmax"(%also) {axis = 0 : si64, onnx_node_name = "b"} : (!t) -> !t
  %c = "onnx.Softmax"(%x) {axis = 1 : si64} : (!t) -> !t
  %dead = "onnx.Exp"(%c) : (!t) -> !t
  %deader = "onnx.Exp"(%dead) : (!t) -> !t
  %sum = "onnx.Sum"(%a, %b, %c) : (!t, !t, !t) -> !t
  return %sum : !t
}

// -----

// CHECK-LABEL:   func.func @random_and_unknown_operators_are_not_merged
// CHECK-COUNT-2: onnx.RandomUniformLike
// CHECK-COUNT-2: onnx.Custom
!t = tensor<2xf32>
func.func @random_and_unknown_operators_are_not_merged(%x: !t) -> (!t, !t, !t, !t) {
  %a = "onnx.RandomUniformLike"(%x) : (!t) -> !t
  %b = "onnx.RandomUniformLike"(%x) : (!t) -> !t
  %c = "onnx.Custom"(%x) {function_name = "Noise", domain_name = "mine"} : (!t) -> !t
  %d = "onnx.Custom"(%x) {function_name = "Noise", domain_name = "mine"} : (!t) -> !t
  return %a, %b, %c, %d : !t, !t, !t, !t
}

// -----

// A branch may reuse what was computed outside it, but not what the other branch computes.
// CHECK-LABEL: func.func @scopes
// CHECK-NEXT:  %[[OUTER:.*]] = "onnx.Exp"
// CHECK-NEXT:  "onnx.If"
// CHECK-NEXT:    "onnx.Neg"(%[[OUTER]])
// CHECK-NEXT:    onnx.Yield
// CHECK-NEXT:  }, {
// CHECK-NEXT:    "onnx.Neg"(%[[OUTER]])
!t = tensor<2xf32>
func.func @scopes(%c: tensor<i1>, %x: !t) -> !t {
  %outer = "onnx.Exp"(%x) : (!t) -> !t
  %y = "onnx.If"(%c) ({
    %inner = "onnx.Exp"(%x) : (!t) -> !t
    %dead = "onnx.Abs"(%x) : (!t) -> !t
    %a = "onnx.Neg"(%inner) : (!t) -> !t
    onnx.Yield %a : !t
  }, {
    %b = "onnx.Neg"(%outer) : (!t) -> !t
    onnx.Yield %b : !t
  }) : (tensor<i1>) -> !t
  return %y : !t
}
