// RUN: onnx-prism-opt --decompose-onnx --split-input-file --verify-diagnostics %s

module attributes {prism.opsets = {ai.onnx = 12}} {
  func.func @unknown_rank_in_opset_12(%x: tensor<*xf32>, %t: tensor<*xi64>) -> tensor<f32> {
    // expected-error @+1 {{node 'head' (SoftmaxCrossEntropyLoss): cannot be decomposed: the rank of its input is unknown}}
    %loss = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) {onnx_node_name = "head"} : (tensor<*xf32>, tensor<*xi64>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

func.func @labels_of_unknown_type(%x: tensor<4x5xf32>) -> tensor<f32> {
  %t = "onnx.Custom"(%x) {function_name = "Labels", domain_name = "mine"} : (tensor<4x5xf32>) -> !onnx.Unknown
  // expected-error @+1 {{input 1 is not known to be a tensor}}
  %loss = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) : (tensor<4x5xf32>, !onnx.Unknown) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

func.func @wrong_only_once_inferred(%x: tensor<5xf32>, %t: tensor<5xi64>) -> tensor<f32> {
  %scores = "onnx.Relu"(%x) : (tensor<5xf32>) -> tensor<*xf32>
  // expected-error @+1 {{the scores have shape [5], but need a batch axis and a class axis}}
  %loss = "onnx.SoftmaxCrossEntropyLoss"(%scores, %t) : (tensor<*xf32>, tensor<5xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

func.func @private_operator(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-warning @+1 {{(com.microsoft.Mystery): this operator is not in the standard and has no rule, so it stays}}
  %y = "onnx.Custom"(%x) {function_name = "Mystery", domain_name = "com.microsoft"} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
