// RUN: onnx-prism-opt --take-known-branches --resolve-sequences --fix-input-shapes=input-shape=input_0=3 %s | FileCheck %s
// RUN: onnx-prism-opt --fold-constants %s | FileCheck %s --check-prefix=FOLDED

// CHECK: @main_graph(%arg0: tensor<3xf32>
// CHECK-NOT: {{onnx.If|Sequence|Neg}}
// CHECK: "onnx.Abs"
// CHECK-NOT: {{Sequence|Neg}}
// FOLDED-NOT: {{onnx.If|Less}}
// FOLDED: "onnx.Abs"
func.func @main_graph(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = onnx.Constant dense<0> : tensor<i64>
  %never = "onnx.Less"(%zero, %zero) : (tensor<i64>, tensor<i64>) -> tensor<i1>
  %chosen = "onnx.If"(%never) ({
  %a = "onnx.Neg"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  onnx.Yield %a : tensor<?xf32>
  }, {
  %b = "onnx.Abs"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  onnx.Yield %b : tensor<?xf32>
  }) : (tensor<i1>) -> tensor<?xf32>
  %list = "onnx.SequenceConstruct"(%chosen) : (tensor<?xf32>) -> !onnx.Seq<tensor<?xf32>>
  %y = "onnx.SequenceAt"(%list, %zero) : (!onnx.Seq<tensor<?xf32>>, tensor<i64>) -> tensor<?xf32>
  onnx.Return %y : tensor<?xf32>
}
