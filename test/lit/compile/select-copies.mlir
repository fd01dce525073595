// RUN: onnx-prism-opt --select-kernels %s | FileCheck %s --check-prefix=EARLY
// RUN: onnx-prism-opt --select-kernels=copies %s | FileCheck %s

// EARLY-NOT: "prism.
// CHECK: "prism.transpose"(%arg0) {cut = 2
// CHECK: "prism.pool"{{.*}}before = [1, 2]{{.*}}kind = "copy"
func.func @main_graph(%x: tensor<?x16x?x?xf32>) -> tensor<?x?x?x16xf32> {
  %pads = onnx.Constant dense<[0, 1, 2, 0, 0, 1, 1, 0]> : tensor<8xi64>
  %0 = "onnx.Transpose"(%x) {perm = [0, 2, 3, 1]} : (tensor<?x16x?x?xf32>) -> tensor<?x?x?x16xf32>
  %1 = "onnx.Pad"(%0, %pads) : (tensor<?x?x?x16xf32>, tensor<8xi64>) -> tensor<?x?x?x16xf32>
  onnx.Return %1 : tensor<?x?x?x16xf32>
}
