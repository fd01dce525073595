// RUN: onnx-prism-opt --compile-pipeline=arch=x86-64-v3 --mlir-elide-elementsattrs-if-larger=16 --split-input-file %s | FileCheck %s

// CHECK: "prism.winograd"{{.*}}epilogue = ["swish"]{{.*}}tensor<2x512x16xf32>)
func.func @main_graph(%x: tensor<1x32x?x?xf32>) -> tensor<1x32x?x?xf32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %w = onnx.Constant dense<0.5> : tensor<32x32x3x3xf32>
  %sums = "onnx.Conv"(%x, %w, %none) {pads = [1, 1, 1, 1]} : (tensor<1x32x?x?xf32>, tensor<32x32x3x3xf32>, none) -> tensor<1x32x?x?xf32>
  %gate = "onnx.Sigmoid"(%sums) : (tensor<1x32x?x?xf32>) -> tensor<1x32x?x?xf32>
  %y = "onnx.Mul"(%sums, %gate) : (tensor<1x32x?x?xf32>, tensor<1x32x?x?xf32>) -> tensor<1x32x?x?xf32>
  onnx.Return %y : tensor<1x32x?x?xf32>
}

// -----

// CHECK: "prism.own_scale"(%arg0)
// CHECK: "prism.byte_rows"(%arg0,
// CHECK: "prism.byte_matmul"{{.*}}epilogue = ["float"], instruction = "avx2"{{.*}}tensor<2x32x16x2xi8>
func.func @main_graph(%x: tensor<?x64xf32>) -> tensor<?x20xf32> {
  %w = onnx.Constant dense<1> : tensor<64x20xi8>
  %none = "onnx.NoValue"() {value} : () -> none
  %bytes, %scale, %zero = "onnx.DynamicQuantizeLinear"(%x) : (tensor<?x64xf32>) -> (tensor<?x64xui8>, tensor<f32>, tensor<ui8>)
  %sums = "onnx.MatMulInteger"(%bytes, %w, %zero, %none) : (tensor<?x64xui8>, tensor<64x20xi8>, tensor<ui8>, none) -> tensor<?x20xi32>
  %y = "onnx.Cast"(%sums) {to = f32} : (tensor<?x20xi32>) -> tensor<?x20xf32>
  onnx.Return %y : tensor<?x20xf32>
}

// -----

// The codes stay packed, eight to a word.
// CHECK: "prism.low_bit_matmul"{{.*}}bits = 4{{.*}}tensor<2x8x16xi32>, tensor<2x2x16xf32>)
func.func @main_graph(%x: tensor<?x64xf32>) -> tensor<?x20xf32> {
  %codes = onnx.Constant dense<7> : tensor<20x2x16xui8>
  %scales = onnx.Constant dense<0.5> : tensor<40xf32>
  %y = "onnx.Custom"(%x, %codes, %scales) {function_name = "MatMulNBits", domain_name = "com.microsoft", K = 64 : si64, N = 20 : si64, bits = 4 : si64, block_size = 32 : si64} : (tensor<?x64xf32>, tensor<20x2x16xui8>, tensor<40xf32>) -> tensor<?x20xf32>
  onnx.Return %y : tensor<?x20xf32>
}

// -----

// The input's product is taken out of the loop.
// CHECK: %[[PROJECTED:.*]] = "prism.matmul"(%arg0,
// CHECK: "prism.recurrence"(%[[PROJECTED]], {{.*}}cell = "gru"
func.func @main_graph(%x: tensor<?x1x5xf32>) -> tensor<?x1x1x8xf32> {
  %none = "onnx.NoValue"() {value} : () -> none
  %w = onnx.Constant dense<0.5> : tensor<1x24x5xf32>
  %r = onnx.Constant dense<0.5> : tensor<1x24x8xf32>
  %y, %last = "onnx.GRU"(%x, %w, %r, %none, %none, %none) {hidden_size = 8 : si64} : (tensor<?x1x5xf32>, tensor<1x24x5xf32>, tensor<1x24x8xf32>, none, none, none) -> (tensor<?x1x1x8xf32>, none)
  onnx.Return %y : tensor<?x1x1x8xf32>
}
