"""`decompose --on`, against a runner with planted faults."""

import tomllib
from pathlib import Path

import onnx
import pytest

import onnx_prism
from support import MODELS, operators_in, parse

MODEL = parse("""g (float[2, 3, 4] x) => (float[2, 3, 8] y) <int64[6] pads = {0, 0, 1, 0, 0, 1}> {
    [kept] a = Softmax<axis = -1>(x)  [middle] b = Softmax<axis = 1>(x)  c = Add(a, b)  d = Sub(x, c)
    [edges] e = Pad<mode = "edge">(d, pads)  f = LeakyRelu<alpha = 0.5>(e)  [zeros] g = Pad(f, pads)
    h = Neg(g)  y = Relu(h)
}""")
PERMUTING = parse("""g (float[1, 8, 8, 3] x) => (float[4, 16, 3] y)
    <int64[6] split = {1, 2, 4, 2, 4, 3}, int64[3] joined = {4, 16, 3}> {
    a = Reshape(x, split)  b = Transpose<perm = [0, 1, 3, 2, 4, 5]>(a)  y = Reshape(b, joined)
}""")


def names_in(model):
    return {node.name for node in model.graph.node}


def test_what_runs_is_left_alone(chip):
    assert onnx_prism.decompose(MODEL, on=chip("none")).graph == MODEL.graph


def test_only_the_calls_at_fault_are_replaced_and_the_lesson_is_saved(prism, chip):
    onnx.save(MODEL, "m.onnx")
    finished = prism(
        "decompose", "m.onnx", "-o", "out.onnx", "--on", chip("axis", "edge"), "--save-target", "chip.toml"
    )
    assert finished.status == 0 and "learned: Pad with" in finished.printed and "learned: Softmax" in finished.printed
    result = onnx.load("out.onnx")
    assert {"kept", "zeros"} <= names_in(result) and names_in(result).isdisjoint(["middle", "edges"])
    assert [entry["operators"] for entry in tomllib.loads(Path("chip.toml").read_text())["wrong"]] == [
        ["Softmax"],
        ["Pad"],
    ]
    assert onnx_prism.decompose(MODEL, target="chip.toml").graph.node == result.graph.node


@pytest.mark.parametrize(
    "faults",
    [
        "axis,edge,alpha,pair,no-Sub",
        "axis,no-Transpose",
        "no-Softmax,no-Sub,no-Pad,no-Where",
        "no-LeakyRelu,no-PRelu,cpu-Softmax,half",
        "old,edge",
    ],
)
def test_faults_that_hide_one_another(chip, faults):
    result = onnx_prism.decompose(MODEL, on=chip(faults))
    report = onnx_prism.verify(MODEL, result, on=chip(faults))
    assert report and not report.fallback and onnx_prism.verify(MODEL, result)


def test_a_limit_on_the_rank_is_learned(chip):
    assert onnx_prism.verify(PERMUTING, onnx_prism.decompose(PERMUTING, on=chip("rank")), on=chip("rank"))


def test_a_loop_that_is_refused_is_unrolled(chip):
    model = parse("""g (float[3] x, int64 n) => (float[3] y) <bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
            d = Identity(c)  u = Sub(s, x)  t = Celu(u) }> }""")
    assert "Loop" in operators_in(onnx_prism.decompose(model, on=chip("none")))
    assert "Loop" not in operators_in(onnx_prism.decompose(model, on=chip("no-Loop"), input_values={"n": 2}))


def test_a_whole_model_keeps_its_loss_unless_that_is_at_fault(chip):
    options = {
        "inputs": MODELS / "bert_dynamo.npz",
        "input_shapes": dict.fromkeys(["input_ids", "attention_mask", "labels"], (3, 7)),
    }
    faults = "no-GatherND", "no-LayerNormalization", "cpu-IsNaN"
    kinds = operators_in(onnx_prism.decompose(MODELS / "bert_dynamo.onnx", on=chip(*faults), **options))
    assert "SoftmaxCrossEntropyLoss" in kinds and kinds.isdisjoint(["GatherND", "LayerNormalization", "IsNaN"])


def test_what_must_stay_on_the_cpu_is_a_warning(chip):
    with pytest.warns(UserWarning, match="CPU"):
        result = onnx_prism.decompose(parse("g (float[2] x) => (float[2] y) { y = Erf(x) }"), on=chip("cpu-Erf"))
    assert operators_in(result) == {"Erf"}


@pytest.mark.parametrize(
    ("text", "fault", "said"),
    [
        ("g (float[2] x) => (float[2] y) { [error] y = Erf(x) }", "no-Erf", "allow that with --approximate"),
        ("g (float[n] x) => (float[n] y) { y = Erf(x) }", "static", "give --input-shape x=N"),
    ],
)
def test_a_refusal_has_a_remedy_and_writes_nothing(prism, chip, text, fault, said):
    onnx.save(parse(text), "m.onnx")
    finished = prism("decompose", "m.onnx", "-o", "out.onnx", "--on", chip(fault), "--save-target", "chip.toml")
    assert finished.status == 1 and said in finished.said
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_a_saved_target_extends_the_given_one(prism, chip):
    onnx.save(MODEL, "m.onnx")
    Path("base.toml").write_text('operators = "*"\nwithout = []\nextends = "core"')
    Path("targets").mkdir()
    options = "decompose", "m.onnx", "-o", "out.onnx", "--on", chip("axis"), "--target", "base.toml", "--save-target"
    assert prism(*options, "base.toml").status == 2
    assert prism(*options, "targets/chip.toml").status == 0
    assert not onnx_prism.check(MODEL, target="targets/chip.toml").supported
