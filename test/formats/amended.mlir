module attributes {prism.format = 1 : i64, prism.opsets = {ai.onnx = 18 : i64, com.microsoft = 1 : i64, local = 1 : i64}} {
  func.func @main_graph(%arg0: tensor<?xi64> {onnx.dim_params = "0:batch", onnx.name = "t"}, %arg1: tensor<?x3xf32> {onnx.dim_params = "0:batch", onnx.name = "x"}, %arg2: tensor<i1> {onnx.name = "c"}, %arg3: tensor<i64> {onnx.name = "n"}, %arg4: tensor<f32> {onnx.name = "idle"}) -> (tensor<f32> {onnx.name = "loss"}, tensor<?x3xf32> {onnx.dim_params = "0:batch", onnx.name = "chosen"}, tensor<?x3xf32> {onnx.name = "looped"}, tensor<3xf32> {onnx.name = "sum"}, tensor<?x3xf32> {onnx.dim_params = "0:batch", onnx.name = "own"}, tensor<3xf32> {onnx.name = "dense"}) {
    %0 = "onnx.Constant"() {prism.initializer = ["default"], value = dense<[1.000000e+00, 2.000000e+00, 3.000000e+00]> : tensor<3xf32>} : () -> tensor<3xf32>
    %1 = "onnx.Constant"() {prism.initializer = ["w"], value = dense<[1.000000e+00, 2.000000e+00, 3.000000e+00]> : tensor<3xf32>} : () -> tensor<3xf32>
    %2 = "onnx.Constant"() {prism.initializer = ["spare"], value = dense<[4.000000e+00, 5.000000e+00]> : tensor<2xf32>} : () -> tensor<2xf32>
    %3 = "onnx.Constant"() {prism.initializer = ["sparse"], value = dense<[0.000000e+00, 7.000000e+00, 0.000000e+00]> : tensor<3xf32>} : () -> tensor<3xf32>
    %4 = "onnx.Mul"(%arg1, %1) {onnx_node_name = "scale", prism.names = ["scores"]} : (tensor<?x3xf32>, tensor<3xf32>) -> tensor<?x3xf32>
    %5 = "onnx.NoValue"() {value} : () -> none
    %6:2 = "onnx.SoftmaxCrossEntropyLoss"(%4, %arg0, %5) {onnx_node_name = "the_loss", prism.names = ["loss", ""]} : (tensor<?x3xf32>, tensor<?xi64>, none) -> (tensor<f32>, none)
    %7 = "onnx.If"(%arg2) ({
      %13 = "onnx.Add"(%4, %0) {prism.names = ["a"]} : (tensor<?x3xf32>, tensor<3xf32>) -> tensor<?x3xf32>
      onnx.Yield %13 : tensor<?x3xf32>
    }, {
      %13 = "onnx.Identity"(%arg1) {prism.names = ["b"]} : (tensor<?x3xf32>) -> tensor<?x3xf32>
      onnx.Yield %13 : tensor<?x3xf32>
    }) {onnx_node_name = "choice", prism.names = ["chosen"]} : (tensor<i1>) -> tensor<?x3xf32>
    %8 = "onnx.Loop"(%arg3, %5, %arg1) ({
    ^bb0(%arg5: tensor<i64>, %arg6: tensor<i1>, %arg7: tensor<?x3xf32>):
      %13 = "onnx.Identity"(%arg6) {prism.names = ["on"]} : (tensor<i1>) -> tensor<i1>
      %14 = "onnx.Add"(%arg7, %4) {prism.names = ["u"]} : (tensor<?x3xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
      onnx.Yield %13, %14 : tensor<i1>, tensor<?x3xf32>
    }) {onnx_node_name = "loop", prism.names = ["looped", "i", "go", "v"]} : (tensor<i64>, none, tensor<?x3xf32>) -> tensor<?x3xf32>
    %9 = "onnx.Scan"(%0, %arg1) ({
    ^bb0(%arg5: tensor<3xf32>, %arg6: tensor<3xf32>):
      %13 = "onnx.Mul"(%arg6, %0) {prism.names = ["p"]} : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
      %14 = "onnx.Add"(%arg5, %13) {prism.names = ["z"]} : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
      onnx.Yield %14 : tensor<3xf32>
    }) {num_scan_inputs = 1 : si64, onnx_node_name = "scan", prism.names = ["sum", "s", "r"]} : (tensor<3xf32>, tensor<?x3xf32>) -> tensor<3xf32>
    %10 = "onnx.Add"(%arg1, %arg1) {onnx_node_name = "call/Add", prism.names = ["own"]} : (tensor<?x3xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
    %11 = "onnx.Identity"(%3) {onnx_node_name = "densify", prism.names = ["dense"]} : (tensor<3xf32>) -> tensor<3xf32>
    %12 = "onnx.Neg"(%arg1) {onnx_node_name = "dead", prism.names = ["nobody_reads"]} : (tensor<?x3xf32>) -> tensor<?x3xf32>
    onnx.Return %6#0, %7, %8, %9, %10, %11 : tensor<f32>, tensor<?x3xf32>, tensor<?x3xf32>, tensor<3xf32>, tensor<?x3xf32>, tensor<3xf32>
  }
  "onnx.EntryPoint"() {func = @main_graph} : () -> ()
}
// onnx-prism amends [["ir_version"], 2279280837, "10"]
// onnx-prism amends [["opset_import"], 0, ["", "local", "com.microsoft"]]
// onnx-prism amends [["producer_name"], 607362505, "maker"]
// onnx-prism amends [["producer_version"], 0, "1.2"]
// onnx-prism amends [["domain"], 0, "org.example"]
// onnx-prism amends [["model_version"], 0, "7"]
// onnx-prism amends [["doc_string"], 0, "note 0"]
// onnx-prism amends [["graph", "node", "scores", "doc_string"], 0, "note 3"]
// onnx-prism amends [["graph", "node", "scores", "metadata_props"], 0, [{"key": "index", "value": "3"}]]
// onnx-prism amends [["graph", "node", "loss", "doc_string"], 0, "note 4"]
// onnx-prism amends [["graph", "node", "loss", "metadata_props"], 0, [{"key": "index", "value": "4"}]]
// onnx-prism amends [["graph", "node", "chosen", "attribute", "then_branch", "g", "name"], 708493672, "yes"]
// onnx-prism amends [["graph", "node", "chosen", "attribute", "then_branch", "g", "doc_string"], 0, "note 27"]
// onnx-prism amends [["graph", "node", "chosen", "attribute", "then_branch", "g", "output", "a", "type"], 30741277, {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_param": "batch"}, {"dim_value": "3"}]}}}]
// onnx-prism amends [["graph", "node", "chosen", "attribute", "then_branch", "g", "metadata_props"], 0, [{"key": "index", "value": "27"}]]
// onnx-prism amends [["graph", "node", "chosen", "attribute", "else_branch", "g", "name"], 3457768884, "no"]
// onnx-prism amends [["graph", "node", "chosen", "attribute", "else_branch", "g", "output", "b", "type"], 30741277, {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_param": "batch"}, {"dim_value": "3"}]}}}]
// onnx-prism amends [["graph", "node", "chosen", "doc_string"], 0, "note 5"]
// onnx-prism amends [["graph", "node", "chosen", "metadata_props"], 0, [{"key": "index", "value": "5"}]]
// onnx-prism amends [["graph", "node", "looped", "attribute", "body", "g", "name"], 4038094941, "again"]
// onnx-prism amends [["graph", "node", "looped", "doc_string"], 0, "note 6"]
// onnx-prism amends [["graph", "node", "looped", "metadata_props"], 0, [{"key": "index", "value": "6"}]]
// onnx-prism amends [["graph", "node", "sum", "attribute", "body", "g", "name"], 4038094941, "each"]
// onnx-prism amends [["graph", "node", "sum", "doc_string"], 0, "note 7"]
// onnx-prism amends [["graph", "node", "sum", "metadata_props"], 0, [{"key": "index", "value": "7"}]]
// onnx-prism amends [["graph", "node", "dense", "doc_string"], 0, "note 9"]
// onnx-prism amends [["graph", "node", "dense", "metadata_props"], 0, [{"key": "index", "value": "9"}]]
// onnx-prism amends [["graph", "node", "nobody_reads", "doc_string"], 0, "note 10"]
// onnx-prism amends [["graph", "node", "nobody_reads", "metadata_props"], 0, [{"key": "index", "value": "10"}]]
// onnx-prism amends [["graph", "node"], 1274112398, ["scores", "loss", "chosen", "looped", "sum", {"input": ["x"], "output": ["own"], "name": "call", "op_type": "Twice", "doc_string": "note 8", "domain": "local", "metadata_props": [{"key": "index", "value": "8"}]}, "dense", "nobody_reads"]]
// onnx-prism amends [["graph", "name"], 818557796, "g"]
// onnx-prism amends [["graph", "initializer", "default", "doc_string"], 0, "note 23"]
// onnx-prism amends [["graph", "initializer", "default", "metadata_props"], 0, [{"key": "index", "value": "23"}]]
// onnx-prism amends [["graph", "initializer", "w", "doc_string"], 0, "note 24"]
// onnx-prism amends [["graph", "initializer", "w", "metadata_props"], 0, [{"key": "index", "value": "24"}]]
// onnx-prism amends [["graph", "initializer", "spare", "doc_string"], 0, "note 25"]
// onnx-prism amends [["graph", "initializer", "spare", "metadata_props"], 0, [{"key": "index", "value": "25"}]]
// onnx-prism amends [["graph", "doc_string"], 0, "note 1"]
// onnx-prism amends [["graph", "input", "t", "doc_string"], 0, "note 11"]
// onnx-prism amends [["graph", "input", "t", "metadata_props"], 0, [{"key": "index", "value": "11"}]]
// onnx-prism amends [["graph", "input", "x", "type"], 1015360490, {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_param": "batch", "denotation": "DATA_BATCH"}, {"dim_value": "3"}]}}, "denotation": "TENSOR"}]
// onnx-prism amends [["graph", "input", "x", "doc_string"], 0, "note 12"]
// onnx-prism amends [["graph", "input", "x", "metadata_props"], 0, [{"key": "index", "value": "12"}]]
// onnx-prism amends [["graph", "input", "c", "doc_string"], 0, "note 13"]
// onnx-prism amends [["graph", "input", "c", "metadata_props"], 0, [{"key": "index", "value": "13"}]]
// onnx-prism amends [["graph", "input", "n", "doc_string"], 0, "note 14"]
// onnx-prism amends [["graph", "input", "n", "metadata_props"], 0, [{"key": "index", "value": "14"}]]
// onnx-prism amends [["graph", "input", "idle", "doc_string"], 0, "note 16"]
// onnx-prism amends [["graph", "input", "idle", "metadata_props"], 0, [{"key": "index", "value": "16"}]]
// onnx-prism amends [["graph", "input"], 0, ["t", "x", "c", "n", {"name": "default", "type": {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_value": "3"}]}}}, "doc_string": "note 15", "metadata_props": [{"key": "index", "value": "15"}]}, "idle"]]
// onnx-prism amends [["graph", "output", "loss", "doc_string"], 0, "note 17"]
// onnx-prism amends [["graph", "output", "loss", "metadata_props"], 0, [{"key": "index", "value": "17"}]]
// onnx-prism amends [["graph", "output", "chosen", "doc_string"], 0, "note 18"]
// onnx-prism amends [["graph", "output", "chosen", "metadata_props"], 0, [{"key": "index", "value": "18"}]]
// onnx-prism amends [["graph", "output", "looped", "doc_string"], 0, "note 19"]
// onnx-prism amends [["graph", "output", "looped", "metadata_props"], 0, [{"key": "index", "value": "19"}]]
// onnx-prism amends [["graph", "output", "sum", "doc_string"], 0, "note 20"]
// onnx-prism amends [["graph", "output", "sum", "metadata_props"], 0, [{"key": "index", "value": "20"}]]
// onnx-prism amends [["graph", "output", "own", "doc_string"], 0, "note 21"]
// onnx-prism amends [["graph", "output", "own", "metadata_props"], 0, [{"key": "index", "value": "21"}]]
// onnx-prism amends [["graph", "output", "dense", "doc_string"], 0, "note 22"]
// onnx-prism amends [["graph", "output", "dense", "metadata_props"], 0, [{"key": "index", "value": "22"}]]
// onnx-prism amends [["graph", "value_info"], 2797030607, [{"name": "scores", "type": {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_param": "batch"}, {"dim_value": "3"}]}}}, "doc_string": "note 26", "metadata_props": [{"key": "index", "value": "26"}]}]]
// onnx-prism amends [["graph", "quantization_annotation"], 0, [{"tensor_name": "x", "quant_parameter_tensor_names": [{"key": "SCALE_TENSOR", "value": "w"}]}]]
// onnx-prism amends [["graph", "metadata_props"], 0, [{"key": "index", "value": "1"}]]
// onnx-prism amends [["metadata_props"], 0, [{"key": "index", "value": "0"}]]
// onnx-prism amends [["functions"], 0, [{"name": "Twice", "input": ["i"], "output": ["o"], "node": [{"input": ["i", "i"], "output": ["o"], "op_type": "Add", "domain": ""}], "doc_string": "note 2", "opset_import": [{"domain": "", "version": "18"}], "domain": "local", "metadata_props": [{"key": "index", "value": "2"}]}]]
