// RUN: onnx-prism-opt %s -o %t.mlir
// RUN: FileCheck %s < %t.mlir
// RUN: onnx-prism-opt - < %t.mlir | diff - %t.mlir

// CHECK: module attributes {prism.format = 1 : i64, prism.opsets = {ai.onnx = 17 : i64}}
// CHECK: func.func @main_graph(%arg0: tensor<?x3xf32> {onnx.dim_params = "0:N", onnx.name = "x"}
func.func @main_graph(%x: tensor<?x3xf32> {onnx.dim_params = "0:N", onnx.name = "x"}, %c: tensor<i1>) -> tensor<*xf32> {
  // CHECK: onnx.Constant dense<[2, 3]> : tensor<2xi64>
  %shape = onnx.Constant dense<[2, 3]>
      : tensor<2xi64>
  // CHECK: "onnx.Constant"() {value_float = 2.500000e-01 : f32} : () -> tensor<f32>
  %quarter = onnx.Constant {value_float = 0.25 : f32} : tensor<f32>
  // CHECK: onnx.Constant dense<[true, false, true, false, false, false, false, false]>
  %packed = onnx.Constant dense<"0x05"> : tensor<8xi1>
  // CHECK: onnx.Constant dense<"onnx.Return <{ // >"> : tensor<!onnx.String>
  %text = onnx.Constant dense<"onnx.Return <{ // >"> : tensor<!onnx.String>
  // CHECK: "onnx.ConstantOfShape"(%{{.*}}) {value = dense<1.000000e+00> : tensor<1xf32>}
  %ones = onnx.ConstantOfShape(%shape) {value = dense<1.0> : tensor<1xf32>} : (tensor<2xi64>) -> tensor<2x3xf32>
  // CHECK: "onnx.ReduceMeanV13"(%arg0) {axes = [1], keepdims = 0 : si64, onnx_node_name = "mean"}
  %mean = "onnx.ReduceMeanV13"(%x) <{axes = [1], keepdims = 0 : si64}> {onnx_node_name = "mean"} : (tensor<?x3xf32>) -> tensor<?xf32>
  // CHECK: "onnx.If"(%arg1) ({
  // CHECK:   onnx.Yield %{{.*}} : tensor<?xf32>
  %y = "onnx.If"(%c) ({
    onnx.Yield %mean : tensor<?xf32>
  }, {
    onnx.Yield %ones : tensor<2x3xf32>
  }) : (tensor<i1>) -> tensor<*xf32>
  // CHECK: onnx.Return %{{.*}} : tensor<*xf32>
  onnx.Return %y : tensor<*xf32>
}
// CHECK: "onnx.EntryPoint"() {func = @main_graph}
