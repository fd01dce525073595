// RUN: onnx-prism-opt --split-input-file --verify-diagnostics %s

func.func @reduction(%x: tensor<4x5xf32>, %t: tensor<4xi64>) {
  // expected-error @+1 {{reduction is 'avg', but must be 'none', 'sum' or 'mean'}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) {reduction = "avg"} : (tensor<4x5xf32>, tensor<4xi64>) -> tensor<f32>
  return
}

// -----

func.func @label_shape(%x: tensor<4x5xf32>, %t: tensor<3xi64>) {
  // expected-error @+1 {{the labels have shape [3], but scores of [4, 5] need [4]}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) : (tensor<4x5xf32>, tensor<3xi64>) -> tensor<f32>
  return
}

// -----

func.func @label_rank(%x: tensor<4x5xf32>, %t: tensor<4x5xi64>) {
  // expected-error @+1 {{the labels have shape [4, 5]}}
  %0 = "onnx.NegativeLogLikelihoodLoss"(%x, %t) : (tensor<4x5xf32>, tensor<4x5xi64>) -> tensor<f32>
  return
}

// -----

func.func @weight_shape(%x: tensor<4x5xf32>, %t: tensor<4xi64>, %w: tensor<4xf32>) {
  // expected-error @+1 {{the weights have shape [4], but need one per class: [5]}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) : (tensor<4x5xf32>, tensor<4xi64>, tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @weight_rank(%x: tensor<*xf32>, %t: tensor<4xi64>, %w: tensor<4x5xf32>) {
  // expected-error @+1 {{the weights have shape [4, 5]}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) : (tensor<*xf32>, tensor<4xi64>, tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @label_type(%x: tensor<4x5xf32>, %t: tensor<4xf32>) {
  // expected-error @+1 {{input 'labels' is tensor(float), but must be one of tensor(int32), tensor(int64)}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) : (tensor<4x5xf32>, tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @types_differ(%x: tensor<4x5xf32>, %t: tensor<4xi64>, %w: tensor<5xf64>) {
  // expected-error @+1 {{input 'weights' is tensor(double), but 'scores' is tensor(float)}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t, %w) : (tensor<4x5xf32>, tensor<4xi64>, tensor<5xf64>) -> tensor<f32>
  return
}

// -----

func.func @too_few_inputs(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{lacks its input 'labels'}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x) : (tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @too_many_inputs(%x: tensor<4x5xf32>, %t: tensor<4xi64>) {
  // expected-error @+1 {{takes at most 1 inputs, but has 2}}
  %0 = "onnx.Relu"(%x, %t) : (tensor<4x5xf32>, tensor<4xi64>) -> tensor<f32>
  return
}

// -----

func.func @unknown_attribute(%x: tensor<4x5xf32>, %t: tensor<4xi64>) {
  // expected-error @+1 {{has no attribute 'ignore_idx' in opset 22; did you mean 'ignore_index'?}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) {ignore_idx = 0 : si64} : (tensor<4x5xf32>, tensor<4xi64>) -> tensor<f32>
  return
}

// -----

func.func @attribute_type(%x: tensor<4x5xf32>, %t: tensor<4xi64>) {
  // expected-error @+1 {{attribute 'ignore_index' must be INT, not FLOAT}}
  %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) {ignore_index = 1.0 : f32} : (tensor<4x5xf32>, tensor<4xi64>) -> tensor<f32>
  return
}

// -----

func.func @foreign_attribute(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{attribute 'axis' is not a number, string, tensor, type or list}}
  %0 = "onnx.Softmax"(%x) {axis = unit} : (tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @missing_attribute(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{needs the attribute 'axis'}}
  %0 = "onnx.Concat"(%x) : (tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @unknown_operator(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{is not an ONNX operator; did you mean 'Relu'?}}
  %0 = "onnx.relu"(%x) : (tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @other_dialect(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{is not in the onnx dialect}}
  %0 = "other.Relu"(%x) : (tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @nameless_custom(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{needs the attribute 'function_name'}}
  %0 = "onnx.Custom"(%x) : (tensor<4x5xf32>) -> tensor<f32>
  return
}

// -----

func.func @foreign_type(%x: tensor<4x5xf32>) {
  // expected-error @+1 {{tensor<4xi7> is not an ONNX type}}
  %0 = "onnx.Relu"(%x) : (tensor<4x5xf32>) -> tensor<4xi7>
  return
}

// -----

func.func @constant_without_value() {
  // expected-error @+1 {{needs exactly one value attribute}}
  %0 = "onnx.Constant"() : () -> tensor<f32>
  return
}

// -----

func.func @constant_of_another_type() {
  // expected-error @+1 {{holds int64 [2], but its result is tensor<f32>}}
  %0 = "onnx.Constant"() {value_ints = [1, 2]} : () -> tensor<f32>
  return
}

// -----

func.func @huge_constant() {
  // expected-error @+1 {{passes ONNX's limit of 2 GB}}
  %0 = "onnx.Constant"() {value = dense<0.0> : tensor<100000x100000xf32>} : () -> tensor<*xf32>
  return
}

// -----

func.func @complex_constant() {
  // expected-error @+1 {{cannot read a complex constant}}
  %0 = "onnx.Constant"() {value = dense<(1.0, 2.0)> : tensor<complex<f32>>} : () -> tensor<complex<f32>>
  return
}

// -----

func.func @use_before_definition(%c: tensor<i1>, %x: tensor<f32>) {
  %0 = "onnx.If"(%c) ({
    // expected-error @+1 {{uses a value before its definition}}
    %1 = "onnx.Relu"(%2) : (tensor<f32>) -> tensor<f32>
    %2 = "onnx.Relu"(%x) : (tensor<f32>) -> tensor<f32>
    onnx.Yield %1 : tensor<f32>
  }, {
    onnx.Yield %x : tensor<f32>
  }) : (tensor<i1>) -> tensor<f32>
  return
}

// -----

func.func @no_yield(%c: tensor<i1>) {
  // expected-error @+1 {{a single block that ends in onnx.Yield}}
  %0 = "onnx.If"(%c) ({}, {}) : (tensor<i1>) -> tensor<f32>
  return
}

// -----

module attributes {prism.opsets = {ai.onnx = 11}} {
  func.func @too_old(%x: tensor<4x5xf32>, %t: tensor<4xi64>) {
    // expected-error @+1 {{needs opset 12 or newer, but the model has 11}}
    %0 = "onnx.SoftmaxCrossEntropyLoss"(%x, %t) : (tensor<4x5xf32>, tensor<4xi64>) -> tensor<f32>
    return
  }
}

// -----

// expected-error @+1 {{expected a func.func with one block}}
%0 = onnx.Constant dense<1.0> : tensor<f32>

// -----

// expected-error @+1 {{must end in onnx.Return or return}}
func.func @no_return() {
  %0 = onnx.Constant dense<1.0> : tensor<f32>
}

// -----

func.func @syntax() {
  // expected-error @+1 {{use of undeclared SSA value name}}
  onnx.Return %ghost : tensor<f32>
}

// -----

func.func @wrong_word(%x: tensor<1x4x2x2xf32>) {
  // expected-error @+1 {{mode is 'crd', but must be 'DCR' or 'CRD'}}
  %0 = "onnx.DepthToSpace"(%x) {blocksize = 2 : si64, mode = "crd"} : (tensor<1x4x2x2xf32>) -> tensor<*xf32>
  // expected-error @+1 {{axis is 4, but its input has rank 4}}
  %1 = "onnx.Softmax"(%x) {axis = 4 : si64} : (tensor<1x4x2x2xf32>) -> tensor<*xf32>
  // expected-error @+1 {{must have no operands, and one result of type none}}
  %2 = "onnx.NoValue"() : () -> tensor<f32>
  // expected-error @+1 {{must come last in its block}}
  "onnx.Yield"() : () -> ()
  return
}

// -----

func.func @wrong_regions(%c: tensor<i1>, %n: tensor<i64>) {
  // expected-error @+1 {{its else_branch must take nothing and yield its 1 results}}
  %0 = "onnx.If"(%c) ({ onnx.Yield %n : tensor<i64> }, { onnx.Yield }) : (tensor<i1>) -> tensor<i64>
  // expected-error @+1 {{its body must take 3 values}}
  %1 = "onnx.Loop"(%n, %c, %n) ({ onnx.Yield %c, %n : tensor<i1>, tensor<i64> })
      : (tensor<i64>, tensor<i1>, tensor<i64>) -> tensor<i64>
  return
}

// -----

func.func @wrong_result(%x: tensor<f32>) -> tensor<i64> {
  // expected-error @+1 {{returns (tensor<f32>), but the function declares (tensor<i64>)}}
  onnx.Return %x : tensor<f32>
}

// -----

// expected-error @+1 {{onnx.name 'x' is empty or taken}}
func.func @one_name(%a: tensor<f32> {onnx.name = "x"}, %b: tensor<f32> {onnx.name = "x"}) {
  return
}
