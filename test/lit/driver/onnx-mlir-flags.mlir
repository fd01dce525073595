// RUN: onnx-prism-opt --decompose-onnx=target=stablehlo --decompose-op-in-onnx HardSwish --verify-each \
// RUN:   --allow-unregistered-dialect --simplify-shape-related-ops-onnx --canonicalize="test-convergence=true" \
// RUN:   --set-onnx-node-name --standard-func-return %s > %t
// RUN: FileCheck %s < %t
// RUN: not grep -E '"onnx.(HardSwish|Softmax|Dim|Shape)"' %t

// CHECK: func.func @flags
// CHECK: "onnx.Exp"({{.*}}) {onnx_node_name = "onnx.Exp_{{[0-9]+}}"}
// CHECK: onnx.Constant dense<6> : tensor<1xi64>
// CHECK-NEXT: {{^ *}}return
func.func @flags(%x: tensor<?x3xf32>) -> (tensor<*xf32>, tensor<1xi64>) {
  %0 = "onnx.HardSwish"(%x) : (tensor<?x3xf32>) -> tensor<*xf32>
  %1 = "onnx.Softmax"(%0) : (tensor<*xf32>) -> tensor<*xf32>
  %2 = "onnx.Dim"(%1) {axis = 1 : si64} : (tensor<*xf32>) -> tensor<1xi64>
  %3 = "onnx.Add"(%2, %2) : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xi64>
  onnx.Return %1, %3 : tensor<*xf32>, tensor<1xi64>
}
