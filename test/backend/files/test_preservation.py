"""What a command was not asked to change stays as it was."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_prism
from support import (
    MODELS,
    SCE,
    assert_same_outputs,
    loss_model,
    operators_in,
    parse,
    run_onnxruntime,
)

LIGHT = sorted((Path(onnx.__file__).parent / "backend" / "test" / "data" / "light").glob("*.onnx"))
CHANGES = {
    "decompose": onnx_prism.decompose,
    "ops": lambda model: onnx_prism.decompose(model, ops=[SCE]),
    "target": lambda model: onnx_prism.decompose(model, target="onnxruntime", ops=[SCE]),
    "grad": lambda model: onnx_prism.grad(model, wrt="w"),
}


def test_the_light_models_come_back_equal():
    assert LIGHT
    for path in LIGHT:
        assert onnx_prism.decompose(path) == onnx.load(path), path.name


def with_every_feature():
    model = parse(f"""g (int64[batch] t, float[batch,3] x, bool c, int64 n, float[3] default = {{1, 2, 3}}, float idle)
        => (float loss, float[batch,3] chosen, float[?,3] looped, float[3] sum, float[batch,3] own, float[3] dense)
        <float[3] w = {{1, 2, 3}}, float[2] spare = {{4, 5}}, float[batch,3] scores> {{
        [scale] scores = Mul(x, w)
        [the_loss] loss = {SCE}(scores, t)
        [choice] chosen = If(c) <then_branch = yes () => (float[batch,3] a) {{ a = Add(scores, default) }},
                                 else_branch = no () => (float[batch,3] b) {{ b = Identity(x) }}>
        [loop] looped = Loop(n, "", x) <body = again (int64 i, bool go, float[?,3] v) => (bool on, float[?,3] u) {{
            on = Identity(go) u = Add(v, scores) }}>
        [scan] sum = Scan(default, x) <num_scan_inputs = 1, body = each (float[3] s, float[3] r) => (float[3] z) {{
            p = Mul(r, default) z = Add(s, p) }}>
        [call] own = local.Twice(x)
        [densify] dense = Identity(sparse)
        [dead] nobody_reads = Neg(x)
    }}
    <domain: "local", opset_import: ["": 18]> Twice (i) => (o) {{ o = Add(i, i) }}""")
    graph = model.graph
    values = numpy_helper.from_array(np.array([7], "f4"), "sparse")
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1])), [3]))
    model.producer_name, model.producer_version, model.domain, model.model_version = "maker", "1.2", "org.example", 7
    graph.input[1].type.denotation = "TENSOR"
    graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="x").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    parts = model, graph, *model.functions, *graph.node, *graph.input, *graph.output, *graph.initializer
    for index, part in enumerate((*parts, *graph.value_info, graph.node[2].attribute[0].g)):
        part.doc_string = f"note {index}"
        part.metadata_props.add(key="index", value=str(index))
    return model


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_all_around_a_rewritten_node_stays(change):
    model = with_every_feature()
    result = change(model)
    assert SCE not in operators_in(result)
    feeds = {"t": np.array([0, 2]), "x": np.ones((2, 3), "f4"), "c": np.array(True), "n": np.array(2)}
    feeds["idle"] = np.array(0, "f4")
    assert_same_outputs(run_onnxruntime(result, feeds)[:6], run_onnxruntime(model, feeds), rtol=1e-6)

    if change is CHANGES["grad"]:  # it inlines local functions
        model.ClearField("functions")
    kept = [x for x in model.graph.node if x.name != "the_loss" and (model.functions or x.domain != "local")]
    assert [node for node in result.graph.node if node in kept] == kept
    del result.graph.output[len(model.graph.output) :]
    for each in model, result:
        each.graph.ClearField("node")
    assert result == model


@pytest.mark.parametrize("name", ["decompose", "ops", "grad"])
def test_an_unknown_domain_stays(name):
    model = parse(f"""g (float[2,3] x, int64[2] t) => (float loss, float[2,3] y) <float[3] w = {{1, 2, 3}}> {{
        y = local.Mystery<level = 3>(x, "", w) s = Mul(x, w) loss = {SCE}(s, t) }}""")
    model.graph.node[0].attribute.append(helper.make_attribute("graphs", [helper.make_graph([], "g", [], [])]))
    model.graph.node[0].attribute.append(helper.make_attribute("tensors", [TensorProto(data_type=1, float_data=[1])]))
    result = CHANGES[name](model)
    assert result.graph.node[0] == model.graph.node[0] and result.opset_import == model.opset_import


def test_an_if_with_a_constant_condition_stays():
    model = parse("""g (float[2] x) => (float[2] y) <bool no = {0}> {
        c = Not(no)
        h = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) }, else_branch = b () => (float[2] q) { q = Abs(x) }>
        y = HardSwish(h) }""")
    assert onnx_prism.decompose(model, ops=["HardSwish"]).graph.node[:2] == model.graph.node[:2]


def test_stale_declarations_are_no_fault():
    model = parse("g (float[5,3] x, float[5,3] z) => (float[5,3] y) <float[2,3] h> { h = Relu(x) y = Add(h, z) }")
    assert onnx_prism.decompose(model) == model


def test_the_given_model_is_not_modified_and_new_nodes_say_where_they_came_from():
    model = loss_model(["N", 5], weighted=True)
    model.graph.node[0].metadata_props.add(key="source", value="train.py:7")
    before = model.SerializeToString()
    decomposed = onnx_prism.decompose(model)
    assert model.SerializeToString() == before
    computing = [node for node in decomposed.graph.node if node.op_type != "Constant"]
    assert all(node.name.startswith("the_loss/") and node.metadata_props[0].value == "train.py:7" for node in computing)
    assert len({node.name for node in computing}) == len(computing)


def test_new_names_avoid_the_models_own():
    model = parse("""g (float[2,3] x, int64[2] t) => (float loss, float[2,3] y) {
        [a] loss = SoftmaxCrossEntropyLoss(x, t)
        ["a/LogSoftmax"] "a/LogSoftmax_output" = Relu(x)
        [b] "a/LogSoftmax_1_output" = Neg("a/LogSoftmax_output")
        y = Abs("a/LogSoftmax_1_output")
    }""")
    feeds = {"x": np.arange(6, dtype="f4").reshape(2, 3), "t": np.array([0, 2])}
    assert_same_outputs(run_onnxruntime(onnx_prism.decompose(model), feeds), run_onnxruntime(model, feeds), rtol=1e-6)


def test_an_input_with_a_default_stays_overridable():
    model = loss_model([2, 3], weighted=True, reduction="sum")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(3, "f4"), "w"))
    feeds = {"x": np.zeros((2, 3), "f4"), "t": np.array([0, 2])}
    decomposed = onnx_prism.decompose(model)
    np.testing.assert_allclose(run_onnxruntime(decomposed, feeds), 2 * np.log(3), rtol=1e-6)
    np.testing.assert_allclose(
        run_onnxruntime(decomposed, feeds | {"w": np.full(3, 2, "f4")}), 4 * np.log(3), rtol=1e-6
    )
    np.testing.assert_allclose(onnx_prism.compile(model).run(feeds), 2 * np.log(3), rtol=1e-6)


def test_a_private_operator_stays_with_a_warning_and_the_loss_after_it_goes():
    model = parse("""g (float[2,2] x, int64[2] t) => (float loss) {
        [act] h = com.microsoft.CDist<metric = "euclidean">(x, x)
        loss = SoftmaxCrossEntropyLoss(h, t)
    }""")
    with pytest.warns(UserWarning, match="'act'.*CDist.*stays"):
        decomposed = onnx_prism.decompose(model)
    feeds = {"x": np.arange(4, dtype="f4").reshape(2, 2), "t": np.array([0, 1])}
    assert SCE not in operators_in(decomposed)
    assert_same_outputs(run_onnxruntime(decomposed, feeds), run_onnxruntime(model, feeds), rtol=1e-6)


def test_the_same_input_gives_the_same_bytes_under_any_hash_seed():
    program = """if True:
        import hashlib, sys, warnings, onnx_prism
        warnings.simplefilter("ignore")
        results = [onnx_prism.decompose(sys.argv[1], **x) for x in ({}, {"target": "core"}, {"opset": 11})]
        for result in (*results, onnx_prism.grad(sys.argv[1], optimizer="adamw"), onnx_prism.decompose(sys.argv[2])):
            print(hashlib.sha256(result.SerializeToString()).hexdigest())
    """
    command = [sys.executable, "-c", program, MODELS / "seg_dynamo.onnx", MODELS / "mlp_ort_training.onnx"]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and len(first.split()) == 5


@pytest.mark.parametrize("call", ["com.microsoft.FastGelu(x)", "ai.onnx.ml.Binarizer(x)", "local.F(x)"])
def test_a_domain_that_is_not_imported_works_in_every_command(prism, call):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[2] x) => (float y) <float[2] w = {{1, 2}}> {{
            h = {call} p = Mul(h, w) y = ReduceSum<keepdims = 0>(p) }}
        <domain: "local", opset_import: ["": 18]> F (i) => (o) {{ o = com.microsoft.FastGelu(i) }}""")
    if "local" not in call:
        model.ClearField("functions")
    onnx.save(model, "m.onnx")
    np.savez("in.npz", **(feeds := {"x": np.array([-1, 2], "f4")}))
    expected = [2.0 if ".ml." in call else 3.750387]
    for options in (), ("--opset", "13"), ("--target", "onnxruntime"), ("--ops", "Gelu"):
        assert prism("decompose", "m.onnx", "-o", "out.onnx", "--verify", *options)[0] == 0
        onnx.checker.check_model("out.onnx")
        np.testing.assert_allclose(run_onnxruntime(onnx.load("out.onnx"), feeds), expected, rtol=1e-5)
    assert prism("check", "m.onnx", "--target", "onnxruntime")[0] == 0
    assert prism("grad", "m.onnx", "-o", "out.mlir")[0] == 0
    if ".ml." not in call:
        assert prism("run", "m.onnx", "--inputs", "in.npz", "-o", "out.npz")[0] == 0
        np.testing.assert_allclose(np.load("out.npz")["y"], expected[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "given", "written"), [("onnxruntime", 15, 8), ("onnxruntime", 14, 14), ("onnx-mlir", 13, 8)]
)
def test_an_ir_version_that_is_too_new_for_the_target_is_lowered(prism, target, given, written):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.ir_version = given
    onnx.save(model, "m.onnx")
    assert ("as it is" in prism("check", "m.onnx", "--target", target)[1]) == (given == written)
    result = onnx_prism.decompose(model, target=target)
    assert result.ir_version == written and run_onnxruntime(result, {"x": np.ones(1, "f4")}) == [-1]
