// RUN: onnx-prism-opt --select-kernels=arch=x86-64-v3 --split-input-file %s | FileCheck %s

// The heads are read and written where they lie.
// CHECK: %[[Y:.*]] = "prism.attention"(%arg0, %arg0, %arg0, %arg1){{.*}}k_axes = [0, 2, 3, 1]{{.*}}scale = 2.5{{.*}}steps = ["add"]{{.*}}y_axes = [0, 2, 1, 3]
// CHECK-NEXT: onnx.Return %[[Y]]
func.func @main_graph(%x: tensor<1x?x3x16xf32>, %mask: tensor<1x1x1x?xf32>) -> tensor<1x?x3x16xf32> {
  %four = onnx.Constant dense<4.0> : tensor<f32>
  %q = "onnx.Transpose"(%x) {perm = [0, 2, 1, 3]} : (tensor<1x?x3x16xf32>) -> tensor<1x3x?x16xf32>
  %k = "onnx.Transpose"(%x) {perm = [0, 2, 3, 1]} : (tensor<1x?x3x16xf32>) -> tensor<1x3x16x?xf32>
  %products = "onnx.MatMul"(%q, %k) : (tensor<1x3x?x16xf32>, tensor<1x3x16x?xf32>) -> tensor<1x3x?x?xf32>
  %scaled = "onnx.Div"(%products, %four) : (tensor<1x3x?x?xf32>, tensor<f32>) -> tensor<1x3x?x?xf32>
  %masked = "onnx.Add"(%scaled, %mask) : (tensor<1x3x?x?xf32>, tensor<1x1x1x?xf32>) -> tensor<1x3x?x?xf32>
  %weights = "onnx.Softmax"(%masked) {axis = -1 : si64} : (tensor<1x3x?x?xf32>) -> tensor<1x3x?x?xf32>
  %heads = "onnx.MatMul"(%weights, %q) : (tensor<1x3x?x?xf32>, tensor<1x3x?x16xf32>) -> tensor<1x3x?x16xf32>
  %y = "onnx.Transpose"(%heads) {perm = [0, 2, 1, 3]} : (tensor<1x3x?x16xf32>) -> tensor<1x?x3x16xf32>
  onnx.Return %y : tensor<1x?x3x16xf32>
}

// -----

// Something else needs the weights, which that kernel never stores.
// CHECK-NOT: prism.attention
// CHECK: "prism.softmax"
func.func @main_graph(%x: tensor<1x?x3x16xf32>, %mask: tensor<1x1x1x?xf32>) -> (tensor<1x?x3x16xf32>, tensor<1x3x?x?xf32>) {
  %four = onnx.Constant dense<4.0> : tensor<f32>
  %q = "onnx.Transpose"(%x) {perm = [0, 2, 1, 3]} : (tensor<1x?x3x16xf32>) -> tensor<1x3x?x16xf32>
  %k = "onnx.Transpose"(%x) {perm = [0, 2, 3, 1]} : (tensor<1x?x3x16xf32>) -> tensor<1x3x16x?xf32>
  %products = "onnx.MatMul"(%q, %k) : (tensor<1x3x?x16xf32>, tensor<1x3x16x?xf32>) -> tensor<1x3x?x?xf32>
  %scaled = "onnx.Div"(%products, %four) : (tensor<1x3x?x?xf32>, tensor<f32>) -> tensor<1x3x?x?xf32>
  %masked = "onnx.Add"(%scaled, %mask) : (tensor<1x3x?x?xf32>, tensor<1x1x1x?xf32>) -> tensor<1x3x?x?xf32>
  %weights = "onnx.Softmax"(%masked) {axis = -1 : si64} : (tensor<1x3x?x?xf32>) -> tensor<1x3x?x?xf32>
  %heads = "onnx.MatMul"(%weights, %q) : (tensor<1x3x?x?xf32>, tensor<1x3x?x16xf32>) -> tensor<1x3x?x16xf32>
  %y = "onnx.Transpose"(%heads) {perm = [0, 2, 1, 3]} : (tensor<1x3x?x16xf32>) -> tensor<1x?x3x16xf32>
  onnx.Return %y, %weights : tensor<1x?x3x16xf32>, tensor<1x3x?x?xf32>
}

// -----

// CHECK: %[[Y:.*]] = "prism.rotary"(%arg0, %arg1, %arg2)
// CHECK-NEXT: onnx.Return %[[Y]]
func.func @main_graph(%x: tensor<1x3x?x16xf32>, %cos: tensor<?x16xf32>, %sin: tensor<?x16xf32>) -> tensor<1x3x?x16xf32> {
  %start = onnx.Constant dense<0> : tensor<1xi64>
  %middle = onnx.Constant dense<8> : tensor<1xi64>
  %end = onnx.Constant dense<16> : tensor<1xi64>
  %last = onnx.Constant dense<-1> : tensor<1xi64>
  %step = onnx.Constant dense<1> : tensor<1xi64>
  %first = "onnx.Slice"(%x, %start, %middle, %last, %step) : (tensor<1x3x?x16xf32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<1x3x?x8xf32>
  %second = "onnx.Slice"(%x, %middle, %end, %last, %step) : (tensor<1x3x?x16xf32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<1x3x?x8xf32>
  %negated = "onnx.Neg"(%second) : (tensor<1x3x?x8xf32>) -> tensor<1x3x?x8xf32>
  %turned = "onnx.Concat"(%negated, %first) {axis = -1 : si64} : (tensor<1x3x?x8xf32>, tensor<1x3x?x8xf32>) -> tensor<1x3x?x16xf32>
  %a = "onnx.Mul"(%x, %cos) : (tensor<1x3x?x16xf32>, tensor<?x16xf32>) -> tensor<1x3x?x16xf32>
  %b = "onnx.Mul"(%turned, %sin) : (tensor<1x3x?x16xf32>, tensor<?x16xf32>) -> tensor<1x3x?x16xf32>
  %y = "onnx.Add"(%a, %b) : (tensor<1x3x?x16xf32>, tensor<1x3x?x16xf32>) -> tensor<1x3x?x16xf32>
  onnx.Return %y : tensor<1x3x?x16xf32>
}

// -----

// A gradient reads the gate too, so each use computes it afresh.
// CHECK: "prism.times_swish"(%arg1, %arg0) {is_slope = 0
func.func @main_graph(%x: tensor<8xf32>, %up: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %gate = "onnx.Sigmoid"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  %swish = "onnx.Mul"(%x, %gate) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %y = "onnx.Mul"(%swish, %up) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  onnx.Return %y, %gate : tensor<8xf32>, tensor<8xf32>
}
