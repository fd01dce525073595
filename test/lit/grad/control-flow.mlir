// RUN: onnx-prism-opt --grad=wrt=x %s | FileCheck %s

// The loop also returns each turn's state, from which a second loop computes the turns again, backwards.
// CHECK: %[[FORWARD:.*]]:3 = "onnx.Loop"
// CHECK: "onnx.Loop"
// CHECK: %[[STATE:.*]] = "onnx.Gather"(%[[FORWARD]]#1,
// CHECK: "onnx.Tanh"(%[[STATE]])
func.func @main_graph(%turns: tensor<i64>, %on: tensor<i1>, %x: tensor<3xf32> {onnx.name = "x"}) -> tensor<3xf32> {
  %y = "onnx.Loop"(%turns, %on, %x) ({
  ^bb0(%index: tensor<i64>, %goes_on: tensor<i1>, %state: tensor<3xf32>):
    %next = "onnx.Tanh"(%state) : (tensor<3xf32>) -> tensor<3xf32>
    onnx.Yield %goes_on, %next : tensor<i1>, tensor<3xf32>
  }) : (tensor<i64>, tensor<i1>, tensor<3xf32>) -> tensor<3xf32>
  onnx.Return %y : tensor<3xf32>
}
