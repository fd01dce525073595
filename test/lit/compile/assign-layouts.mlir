// RUN: onnx-prism-opt --assign-layouts --split-input-file %s | FileCheck %s

// The channels stay last through arithmetic, a concatenation and a reduction.
// CHECK: %[[SCALE:.*]] = "onnx.Transpose"{{.*}} -> tensor<1x1x1x16xf32>
// CHECK-NEXT: "onnx.Mul"(%arg0, %[[SCALE]])
// CHECK-NEXT: "onnx.Concat"{{.*}}axis = 3
// CHECK-NEXT: dense<[1, 2]>
// CHECK-NEXT: %[[MEAN:.*]] = "onnx.ReduceMean"
// CHECK-NEXT: onnx.Return %[[MEAN]]
func.func @main_graph(%x: tensor<?x?x?x16xf32>, %scale: tensor<16x1x1xf32>) -> tensor<?x32xf32> {
  %0 = "onnx.Transpose"(%x) {perm = [0, 3, 1, 2]} : (tensor<?x?x?x16xf32>) -> tensor<?x16x?x?xf32>
  %1 = "onnx.Mul"(%0, %scale) : (tensor<?x16x?x?xf32>, tensor<16x1x1xf32>) -> tensor<?x16x?x?xf32>
  %2 = "onnx.Concat"(%0, %1) {axis = 1 : si64} : (tensor<?x16x?x?xf32>, tensor<?x16x?x?xf32>) -> tensor<?x32x?x?xf32>
  %axes = onnx.Constant dense<[2, 3]> : tensor<2xi64>
  %3 = "onnx.ReduceMean"(%2, %axes) {keepdims = 0 : si64} : (tensor<?x32x?x?xf32>, tensor<2xi64>) -> tensor<?x32xf32>
  onnx.Return %3 : tensor<?x32xf32>
}

// -----

// CHECK-NOT: Transpose
// CHECK: "prism.matmul"(%arg0, %arg1){{.*}}left_layout = "rows", right_layout = "columns"
func.func @main_graph(%a: tensor<?x4xf32>, %b: tensor<8x4xf32>) -> tensor<?x8xf32> {
  %0 = "onnx.Transpose"(%b) : (tensor<8x4xf32>) -> tensor<4x8xf32>
  %1 = "prism.matmul"(%a, %0) {columns = 8 : si64, left_layout = "rows", right_layout = "rows"} : (tensor<?x4xf32>, tensor<4x8xf32>) -> tensor<?x8xf32>
  onnx.Return %1 : tensor<?x8xf32>
}
