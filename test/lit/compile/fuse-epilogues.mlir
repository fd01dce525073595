// RUN: onnx-prism-opt --fuse-epilogues --split-input-file %s | FileCheck %s

// CHECK: %[[Y:.*]] = "prism.pool"(%arg0, %arg0){{.*}}epilogue = ["add", "clip"]{{.*}}numbers = [0.0
// CHECK-NEXT: onnx.Return %[[Y]]
func.func @main_graph(%x: tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32> {
  %0 = "prism.pool"(%x) {kind = "maximum", taps = [1, 1], strides = [1, 1], dilations = [1, 1], before = [0, 0], after = [0, 0]} : (tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  %1 = "onnx.Add"(%x, %0) : (tensor<?x4x4x16xf32>, tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  %2 = "onnx.Relu"(%1) : (tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  onnx.Return %2 : tensor<?x4x4x16xf32>
}

// -----

// Only the run shows whether this sum broadcasts.
// CHECK-NOT: epilogue
// CHECK: "onnx.Add"
func.func @main_graph(%x: tensor<?x4x4x16xf32>, %other: tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32> {
  %0 = "prism.pool"(%x) {kind = "maximum", taps = [1, 1], strides = [1, 1], dilations = [1, 1], before = [0, 0], after = [0, 0]} : (tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  %1 = "onnx.Add"(%0, %other) : (tensor<?x4x4x16xf32>, tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  onnx.Return %1 : tensor<?x4x4x16xf32>
}

// -----

// Something else needs the result as it is.
// CHECK-NOT: epilogue
// CHECK: "onnx.Relu"
func.func @main_graph(%x: tensor<?x4x4x16xf32>) -> (tensor<?x4x4x16xf32>, tensor<?x4x4x16xf32>) {
  %0 = "prism.pool"(%x) {kind = "maximum", taps = [1, 1], strides = [1, 1], dilations = [1, 1], before = [0, 0], after = [0, 0]} : (tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  %1 = "onnx.Relu"(%0) : (tensor<?x4x4x16xf32>) -> tensor<?x4x4x16xf32>
  onnx.Return %0, %1 : tensor<?x4x4x16xf32>, tensor<?x4x4x16xf32>
}
