// RUN: onnx-prism-opt --shape-inference %s | FileCheck %s

// CHECK-LABEL: @inferred
// CHECK: "onnx.RMSLayerNormalization"{{.*}} -> (tensor<?x4xf32>, tensor<?x1xf32>)
// CHECK: "onnx.Neg"{{.*}} -> tensor<?x4xf32>
// CHECK: "onnx.Dim"{{.*}} -> tensor<1xi64>
func.func @inferred(%x: tensor<?x4xf32>, %s: tensor<4xf32>) -> tensor<*xi64> {
  %y, %inverse = "onnx.RMSLayerNormalization"(%x, %s, %s)
      : (tensor<?x4xf32>, tensor<4xf32>, tensor<4xf32>) -> (tensor<*xf32>, tensor<*xf32>)
  %negated = "onnx.Neg"(%y) : (tensor<*xf32>) -> tensor<*xf32>
  %rows = "onnx.Dim"(%negated) : (tensor<*xf32>) -> tensor<*xi64>
  return %rows : tensor<*xi64>
}

// CHECK-LABEL: @kept
// CHECK: "onnx.ShapeTransform"(%arg0) {index_map = #map}
// CHECK: "onnx.LayoutTransform"{{.*}} -> tensor<1x4x2x3xf32, #onnx.layout<{dataLayout = "NCHW4C"}>>
// CHECK: onnx.Constant{{.*}}sparse<{{.*}}, 2.000000e+00> : tensor<3x2xf32>
func.func @kept(%x: tensor<1x4x3x2xf32>) {
  %swapped = "onnx.ShapeTransform"(%x) {index_map = affine_map<(n, c, h, w) -> (n, c, w, h)>}
      : (tensor<1x4x3x2xf32>) -> tensor<1x4x2x3xf32>
  %tiled = "onnx.LayoutTransform"(%swapped) {target_layout = #onnx.layout<{dataLayout = "NCHW4C"}>}
      : (tensor<1x4x2x3xf32>) -> tensor<1x4x2x3xf32, #onnx.layout<{dataLayout = "NCHW4C"}>>
  %sparse = onnx.Constant sparse<[[0, 1]], [2.0]> : tensor<3x2xf32>
  return
}
