// RUN: not onnx-prism-opt --decompose-onnx=ops=Erf,Gelu %s 2>&1 | FileCheck %s --check-prefix=EXACT
// RUN: onnx-prism-opt --decompose-onnx="ops=Erf,Gelu approximate" %s | FileCheck %s

// EXACT: it has only an approximation
// CHECK: func.func @erf
// CHECK-NOT: "onnx.Erf"
// CHECK: return
func.func @erf(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "onnx.Erf"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
