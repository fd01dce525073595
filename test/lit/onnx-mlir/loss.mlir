// REQUIRES: onnx-mlir

// onnx-mlir cannot compile this loss by itself.
// RUN: not onnx-mlir --EmitLLVMIR %s -o %t.original

// It reads our text in both forms, keeps the mask, and builds no Log of Softmax.
// RUN: onnx-prism decompose %s --target onnx-mlir --loss-form gather -o %t.gather.mlir
// RUN: onnx-mlir --EmitONNXIR --printIR %t.gather.mlir | FileCheck %s
// RUN: onnx-mlir --EmitLLVMIR %t.gather.mlir -o %t.gather
// RUN: onnx-prism decompose %s --target onnx-mlir --loss-form onehot -o %t.onehot.mlir
// RUN: onnx-mlir --EmitONNXIR --printIR %t.onehot.mlir | FileCheck %s
// RUN: onnx-mlir --EmitLLVMIR %t.onehot.mlir -o %t.onehot

// CHECK: func.func @main_graph(%arg0: tensor<?x?xf32>
// CHECK: dense<-100>
// CHECK-NOT: "onnx.Softmax"
// CHECK: "onnx.Exp"
// CHECK-NOT: "onnx.Einsum"
// CHECK: return
func.func @main_graph(%x: tensor<?x?xf32>, %t: tensor<?xi64>, %w: tensor<?xf32>) -> tensor<f32> {
  %p = "onnx.LogSoftmax"(%x) {axis = 1 : si64} : (tensor<?x?xf32>) -> tensor<?x?xf32>
  %loss = "onnx.NegativeLogLikelihoodLoss"(%p, %t, %w) {ignore_index = -100 : si64} : (tensor<?x?xf32>, tensor<?xi64>, tensor<?xf32>) -> tensor<f32>
  onnx.Return %loss : tensor<f32>
}
"onnx.EntryPoint"() {func = @main_graph} : () -> ()
