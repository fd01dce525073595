module attributes {prism.format = 1 : i64, prism.opsets = {ai.onnx = 11 : i64, local = 1 : i64}} {
  func.func @main_graph(%arg0: tensor<?x2x2xf32> {onnx.dim_params = "0:N", onnx.name = "x"}, %arg1: tensor<i1> {onnx.name = "c"}) -> (tensor<?x2x2xf32> {onnx.dim_params = "0:N", onnx.name = "y"}, tensor<?x2x2xf32> {onnx.dim_params = "0:N", onnx.name = "z"}, tensor<i64> {onnx.name = "count"}, tensor<130xi1> {onnx.name = "mask"}, tensor<4xf32> {onnx.name = "negated"}) {
    %0 = "onnx.LogSoftmax"(%arg0) {axis = 1 : si64} : (tensor<?x2x2xf32>) -> !onnx.Unknown
    %1:2 = "onnx.Dropout"(%0) {ratio = 2.500000e-01 : f32} : (!onnx.Unknown) -> (!onnx.Unknown, none)
    %2 = "onnx.Custom"(%1#0) {domain_name = "local", function_name = "Leak", slope = 5.000000e-01 : f32} : (!onnx.Unknown) -> tensor<?x2x2xf32>
    %3 = "onnx.If"(%arg1) ({
      %8 = "onnx.ReduceMaxV13"(%2) {axes = [1]} : (tensor<?x2x2xf32>) -> !onnx.Unknown
      %9 = "onnx.Sub"(%2, %8) : (tensor<?x2x2xf32>, !onnx.Unknown) -> tensor<?x2x2xf32>
      onnx.Yield %9 : tensor<?x2x2xf32>
    }, {
      %8 = "onnx.Neg"(%arg0) : (tensor<?x2x2xf32>) -> tensor<?x2x2xf32>
      onnx.Yield %8 : tensor<?x2x2xf32>
    }) : (tensor<i1>) -> tensor<?x2x2xf32>
    %4 = "onnx.Size"(%arg0) : (tensor<?x2x2xf32>) -> tensor<i64>
    %5 = onnx.Constant dense<"0x01000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001000001"> : tensor<130xi1>
    %6 = "onnx.Constant"() {sparse_value = {onnx.proto = "\0A\0Csparse_value\A0\01\0B\B2\01!\0A\0D\08\01\10\01B\01vJ\04\00\00\E0@\12\0E\08\01\10\07J\08\02\00\00\00\00\00\00\00\18\04"}} : () -> !onnx.Unknown
    %7 = "onnx.Neg"(%6) : (!onnx.Unknown) -> tensor<4xf32>
    onnx.Return %2, %3, %4, %5, %7 : tensor<?x2x2xf32>, tensor<?x2x2xf32>, tensor<i64>, tensor<130xi1>, tensor<4xf32>
  }
  func.func private @"local:Leak:1"(%arg0: !onnx.Unknown {onnx.name = "x"}) -> (!onnx.Unknown {onnx.name = "y"}) attributes {prism.function = "\0A\04Leak\22\01x*\01y2\05slopeJ\04\0A\00\10\0BR\05local"} {
    %0 = "onnx.LeakyRelu"(%arg0) {alpha = {onnx.proto = "\0A\05alpha\A0\01\01\AA\01\05slope"}} : (!onnx.Unknown) -> !onnx.Unknown
    onnx.Return %0 : !onnx.Unknown
  }
  "onnx.EntryPoint"() {func = @main_graph} : () -> ()
}
