// RUN: onnx-prism-opt --adapt="lora=layer lora-option=rank=2" %s | FileCheck %s --check-prefix=ADAPTED
// RUN: onnx-prism-opt --grad=wrt=x --compile-pipeline=arch=x86-64-v3 %s | FileCheck %s

// ADAPTED: "onnx.Custom"(%arg0,
// ADAPTED: "onnx.MatMul"(%arg0, {{.*}} -> tensor<?x2xf32>
// ADAPTED: "onnx.Add"

// Both ways read the same packed codes.
// CHECK: "prism.low_bit_matmul"(%arg0, %[[CODES:[0-9]+]], {{.*}}is_transposed = 0
// CHECK: "prism.low_bit_matmul"(%arg1, %[[CODES]], {{.*}}is_transposed = 1
func.func @main_graph(%x: tensor<?x64xf32> {onnx.name = "x"}) -> tensor<?x20xf32> {
  %codes = onnx.Constant dense<7> : tensor<20x2x16xui8>
  %scales = onnx.Constant dense<0.5> : tensor<40xf32>
  %y = "onnx.Custom"(%x, %codes, %scales) {function_name = "MatMulNBits", domain_name = "com.microsoft", onnx_node_name = "/layer/MatMul", K = 64 : si64, N = 20 : si64, bits = 4 : si64, block_size = 32 : si64} : (tensor<?x64xf32>, tensor<20x2x16xui8>, tensor<40xf32>) -> tensor<?x20xf32>
  onnx.Return %y : tensor<?x20xf32>
}
