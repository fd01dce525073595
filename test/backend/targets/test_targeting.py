"""What `--target`, `--opset`, `--input-shape` and `check` do for a user."""

import json

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.rules import Refusal, decomposition, op
from support import assert_close, operators_in, parse, run_onnxruntime

MIXED = """g (float[n, 4] x) => (float[n, 4] y, float[n, 4] z) {
    [first] a = Mish(x)  [second] b = Mish(a)  [kept] y = Exp(b)  [odd] z = local.Mystery(x)
}"""


@pytest.fixture
def run(prism):
    def command(name, model, *arguments):
        onnx.save(model, "in.onnx")
        output = ["-o", "out.onnx"] if name == "decompose" else []
        return prism(name, "in.onnx", *output, *arguments)

    return command


@pytest.mark.parametrize(("first", "second"), [(13, 11), (13, 10), (18, 12), (11, 13), (11, 21)])
@pytest.mark.parametrize("shape", ["2, 3, 4", "n, m, k"])
def test_softmax_keeps_its_meaning(first, second, shape):
    original = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Softmax<axis = 1>(x) }}", first)
    model = onnx_prism.decompose(original, opset=second)
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", second)]
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import)
    (y,) = run_onnxruntime(model, {"x": np.zeros((2, 3, 4), "f4")})
    assert_close(y, np.full((2, 3, 4), 1 / 3 if first >= 13 else 1 / 12), rtol=1e-6)


@pytest.mark.parametrize(("first", "second"), [(11, 13), (20, 13), (13, 11), (13, 21)])
def test_a_change_of_opset_keeps_the_operators_that_it_has(first, second):
    text = """g (float[n, 4] x) => (float[4] y) <float two = {2}, int64 last = {-1}> {
        a = Relu(x)  b = Pow(a, two)  c = Sub(b, two)  y = Gather(c, last)
    }"""
    model = onnx_prism.decompose(parse(text, first), opset=second)
    assert [node.op_type for node in model.graph.node] == ["Relu", "Pow", "Sub", "Gather"]


def test_an_opset_reaches_into_subgraphs_and_functions():
    text = """g (float[2, 3] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] r) { r = local.Peak(x) },
                   else_branch = b () => (float[2] r) <int64[1] one = {1}> { r = ReduceSum<keepdims = 0>(x, one) }>
    }
    <domain: "local", opset_import: ["": 18]>
    Peak (x) => (y) { last = Constant<value_ints = [-1]>()  y = ReduceMax<keepdims = 0>(x, last) }"""
    model, x = onnx_prism.decompose(parse(text), opset=11), np.arange(6, dtype="f4").reshape(2, 3)
    onnx.checker.check_model(model, full_check=True)
    assert [run_onnxruntime(model, {"x": x, "c": np.array(c)})[0].tolist() for c in (True, False)] == [[2, 5], [3, 12]]


def test_a_pool_keeps_its_size_in_an_opset_that_counts_windows_otherwise():
    text = """g (float[1, 1, 2] x) => (float[1, 1, 1] y) {
        y = AveragePool<kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1>(x)
    }"""
    model = onnx_prism.decompose(parse(text, 22), opset=13)
    onnx.checker.check_model(model, full_check=True)
    assert run_onnxruntime(model, {"x": np.array([[[2, 4]]], "f4")})[0].tolist() == [[[3]]]


def test_constants_before_opset_9_are_initializers():
    model = onnx_prism.decompose(parse("g (bool[2] a, bool[2] b) => (bool[2] y) { y = Or(a, b) }", 7), target="rknn")
    onnx.checker.check_model(model, full_check=True)
    assert run_onnxruntime(model, {"a": np.array([True, False]), "b": np.zeros(2, bool)})[0].tolist() == [True, False]


def test_the_summary_states_the_change_of_opset(run):
    model = parse("g (float[n] x, int64[2] s) => (float[?, ?] y) { y = Reshape<allowzero = 1>(x, s) }")
    status, _, messages = run("decompose", model, "--opset", "13")
    assert (status, "opset 18 becomes 13" in messages) == (0, True)


def test_check_lists_everything_at_once(run):
    status, table, _ = run("check", parse(MIXED), "--target", "core")
    assert status == 1
    assert table.index("local.Mystery") < table.index("Mish")
    assert "BLOCKED at 'odd'" in table
    report = json.loads(run("check", parse(MIXED), "--target", "core", "--json").printed)
    rows = {row["operator"]: row for row in report["unsupported"]}
    assert rows.keys() == {"Mish", "local.Mystery"}
    assert (rows["Mish"]["nodes"], rows["Mish"]["blocked_by"], rows["Mish"]["why"]) == (2, None, "it is not supported")
    assert rows["Mish"]["route"][0].startswith("Mish.")
    assert rows["Mish"]["cost"] >= sum(rows["Mish"]["emits"].values()) > 2


def test_a_blocked_model_is_not_written(run, tmp_path):
    status, _, messages = run("decompose", parse(MIXED), "--target", "core")
    assert status == 1
    assert "node 'odd' (local.Mystery)" in messages
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.usefixtures("own_rules")
def test_a_rule_of_your_own_unblocks_it():
    @decomposition("Mystery", domain="local")
    def leaky(x, *, slope=0.5):
        if x.rank != 2:
            raise Refusal("it takes matrices")
        return op.LeakyRelu(x, alpha=slope)

    original = parse(MIXED)
    model = onnx_prism.decompose(original, target="core")
    assert "LeakyRelu" not in operators_in(model)
    assert original.graph.node[2] in model.graph.node
    assert run_onnxruntime(model, {"x": np.array([[-2, -1, 0, 3]], "f4")})[1].tolist() == [[-1, -0.5, 0, 3]]


def test_a_model_that_fits_is_left_alone(run):
    model = parse("g (float[n] x) => (float[n] y) { y = Mish(x) }")
    assert onnx_prism.decompose(model, target="onnxruntime") == model
    assert "fits onnxruntime as it is" in run("check", model, "--target", "onnxruntime")[1]


def test_an_approximation_needs_an_opt_in(run):
    model = parse("g (float[n] x) => (float[n] y) { y = Erf(x) }")
    status, _, messages = run("decompose", model, "--ops", "Erf,Gelu")
    assert (status, "--approximate" in messages) == (1, True)
    status, _, messages = run("decompose", model, "--ops", "Erf,Gelu", "--approximate", "--verify")
    assert (status, "approximates Erf, with an error of" in messages) == (0, True)


def test_fixed_sizes_fold_shape_arithmetic(run, tmp_path):
    text = """g (float[n, m] x, float[n] other) => (float[k] y) {
        s = Shape(x)  count = ReduceProd(s)  y = Reshape(x, count)
    }"""
    assert run("decompose", parse(text), "--input-shape", "x=2x3", "--verify")[0] == 0
    model = onnx.load(tmp_path / "out.onnx")
    assert operators_in(model) == {"Constant", "Reshape"}
    sizes = [
        [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in (*model.graph.input, *model.graph.output)
    ]
    assert sizes == [[2, 3], [2], [6]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target tensort", "did you mean 'tensorrt'"),
        ("--opset 9", "must be from 10 to"),
        ("--input-shape z=1", "no input tensor 'z'"),
        ("--input-shape x=1x5", "which [1, 5] does not fit"),
    ],
)
def test_mistakes(run, arguments, message):
    status, _, messages = run("decompose", parse(MIXED), *arguments.split())
    assert (status, message in messages) == (2, True), messages


def test_an_unknown_rank_is_called_that(run):
    model = parse("g (float[] x) => (float[] y) { y = ReduceSum(x) }")
    assert "needs input 0 to have a known rank" in run("check", model, "--target", "onnx-mlir")[1]


def test_a_node_of_unknown_types_is_not_passed_in_silence(tmp_path):
    target = tmp_path / "chip.toml"
    target.write_text('operators = ["own.Magic"]\n[[accept]]\noperators = ["Shape"]\nranks = 2')
    model = parse("g (float[2] x) => (int64[n] y) { a = own.Magic(x) [measure] y = Shape(a) }")
    model.opset_import.add(domain="own", version=1)
    with pytest.warns(UserWarning, match=r"'measure' \(Shape\): it stays unchecked"):
        onnx_prism.decompose(model, target=target)


def test_check_with_operators_alone(prism):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Softsign(x) }"), "m.onnx")
    status, printed, _ = prism("check", "m.onnx", "--ops", "Softsign")
    assert status == 0 and "can reach a form without Softsign" in printed


def test_an_operator_without_a_rule_is_named_and_not_what_follows_it():
    model = parse("g (float[2] x) => (float[2] y) { a = own.Magic(x) b = Softsign(a) y = Relu(b) }")
    model.opset_import.add(domain="own", version=1)
    with pytest.raises(onnx_prism.Error, match="Magic") as raised:
        onnx_prism.decompose(model, target="core")
    assert "Softsign" not in str(raised.value)
