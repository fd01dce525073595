// RUN: onnx-prism-opt --grad=wrt=w %s | FileCheck %s
// RUN: onnx-prism-opt --grad="wrt=w loss=mse optimizer=sgd optimizer-option=momentum=0.9" %s \
// RUN:   | FileCheck %s --check-prefix=STEP
// RUN: onnx-prism-opt --attach-loss="loss=nll loss-option=reduction=sum" %s | FileCheck %s --check-prefix=LOSS
// RUN: not onnx-prism-opt --grad=optimizer-option=momentum=0.9 %s 2>&1 | FileCheck %s --check-prefix=USAGE

// CHECK: onnx.name = "y_grad"{{.*}} -> ({{.*}}onnx.name = "y"{{.*}}tensor<4x2xf32> {onnx.name = "w_grad"})
// CHECK: "onnx.Gemm"{{.*}}transA = 1
// STEP: onnx.name = "labels"{{.*}}onnx.name = "learning_rate"{{.*}}onnx.name = "w.updated"
// LOSS: "onnx.NegativeLogLikelihoodLoss"{{.*}}reduction = "sum"
// USAGE: options for the optimizer need --optimizer
func.func @main_graph(%x: tensor<?x4xf32> {onnx.name = "x"}, %w: tensor<4x2xf32> {onnx.name = "w"}) -> (tensor<?x2xf32> {onnx.name = "y"}) {
  %y = "onnx.MatMul"(%x, %w) : (tensor<?x4xf32>, tensor<4x2xf32>) -> tensor<?x2xf32>
  onnx.Return %y : tensor<?x2xf32>
}
