// RUN: not onnx-prism-opt --split-input-file --verify-diagnostics %s 2>&1 | FileCheck %s
// RUN: not onnx-prism-opt --split-input-file %s 2>&1 | FileCheck %s --check-prefix=PLAIN

func.func @not_produced() {
  // CHECK: verify-diagnostics.mlir:6:6: error: {{.*}} "something" was not produced
  // expected-error @below {{something}}
  return
}

// -----

func.func @unexpected(%x: tensor<f32>) {
  // CHECK: verify-diagnostics.mlir:15:8: error: unexpected error: 'onnx.Nope' op
  // PLAIN: verify-diagnostics.mlir:15:8: error: 'onnx.Nope' op: is not an ONNX operator
  %0 = "onnx.Nope"(%x) : (tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @matched(%x: tensor<f32>) {
  // CHECK-NOT: Never
  %0 = "onnx.Never"(%x) : (tensor<f32>) -> tensor<f32>
  // expected-error-re @above {{is not an {{[A-Z]+}} operator}}
  return
}
