"""When results differ, verification says where they part, and which rule is to blame."""

import json

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.rules import decomposition, op
from onnx_prism.verification import blame
from support import FORMS, MODELS, loss_model, parse


def graph(body, constants=""):
    return parse(f"g (float[N,50] x) => (float[N,50] y) <float one = {{1}}{constants}> {{ {body} }}")


@pytest.fixture
def culprit(verify):
    def find(before, after):
        status, printed, _ = verify(before, after, "--json")
        assert status == 1
        return json.loads(printed)["verification"]["first_difference"]

    return find


@pytest.mark.usefixtures("own_rules")
def test_a_wrong_rule_is_named(prism, tmp_path):
    @decomposition("Softsign")
    def mistaken(x):
        return op.Tanh(x)

    def complaint_about(model, name):
        onnx_prism.save(model, name)
        status, _, said = prism("decompose", name, "-o", "out.onnx", "--ops", "Softsign,Relu", "--verify")
        assert status == 1
        return said

    plain = graph("[first] a = Relu(x) [second] b = Softsign(a) [third] c = Relu(b) [last] y = Add(c, one)")
    nested = graph("""yes = Constant<value = bool {1}>()
        [branch] y = If<then_branch = t () => (float[N,50] a) { [inner] a = Softsign(x) },
                        else_branch = e () => (float[N,50] b) { b = Neg(x) }>(yes)""")
    for name in "plain.onnx", "plain.mlir":
        said = complaint_about(plain, name)
        assert f"{name}: note: the values first part at node 'second' (Softsign)" in said
        assert f"{name}: note: the rules applied to it: Softsign.mistaken\n" in said
    said = complaint_about(nested, "nested.onnx")
    assert "first part at node 'branch' (If)" in said
    assert "inside it: node 'inner' (Softsign), by Softsign.mistaken\n" in said
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("batch", [200, 5])
@pytest.mark.parametrize("position", [0, -1])
def test_an_edit_in_a_whole_model(culprit, monkeypatch, position, batch):
    monkeypatch.setattr(blame, "_MOST_VALUES_IN_A_RUN", batch)
    before = onnx.load(MODELS / "bert_dynamo.onnx")
    after = onnx_prism.decompose(before, ops=["LayerNormalization", "Softmax"])
    edited = [node for node in before.graph.node if node.op_type == "LayerNormalization"][position]
    next(node for node in after.graph.node if node.name == f"{edited.name}/Sqrt").op_type = "Exp"
    found = culprit(before, after)
    assert (found["node"], found["replaced_by"]["Exp"], found["rules"][0].partition(".")[0]) == (
        edited.name,
        1,
        edited.op_type,
    )


def test_a_difference_that_vanishes_is_not_blamed(culprit):
    before = graph("a = Identity(x) b = Abs(a) c = Sin(b) y = Neg(c)")
    assert culprit(before, graph("a = Neg(x) b = Abs(a) c = Cos(b) y = Neg(c)"))["value"] == "c"


def test_a_small_error_that_is_magnified(culprit):
    rest = "b = Sub(a, x) y = Sign(b)"
    found = culprit(
        graph(f"[tiny] a = Identity(x) {rest}"), graph(f"a = Mul(x, near) {rest}", ", float near = {1.00001}")
    )
    assert found["value"] == "b" and "node 'tiny' (Identity)" in found["remarks"][0]


def test_rounding_that_piles_up_does_not_hide_a_later_fault(culprit):
    before = graph("a = Identity(x) b = Identity(a) c = Identity(b) d = Identity(c) y = Neg(d)")
    drift = "a = Mul(x, near) b = Mul(a, near) c = Mul(b, near)"
    assert culprit(before, graph(f"{drift} d = Abs(c) y = Neg(d)", ", float near = {1.00005}"))["value"] == "d"


def test_a_changed_weight(culprit):
    before, after = (graph("a = Mul(x, w) y = Neg(a)", f", float w = {{{w}}}") for w in (2, 3))
    found = culprit(before, after)
    assert (found["value"], found["remarks"]) == ("a", ["its constant 'w' differs"])


def test_a_changed_attribute(culprit):
    before, after = (graph(f"a = Elu<alpha = {alpha}>(x) y = Neg(a)") for alpha in (0.1, 0.2))
    assert culprit(before, after)["remarks"] == ["its attribute 'alpha' differs"]


def test_rules_of_an_earlier_rewrite_are_not_blamed(culprit):
    before = onnx_prism.decompose(graph("[soft] y = Softsign(x)"), ops=["Softsign"])
    after = onnx.ModelProto.FromString(before.SerializeToString())
    after.graph.node[-1].op_type = "Mul"
    assert culprit(before, after)["rules"] == []


def test_values_without_a_counterpart_are_admitted(culprit):
    found = culprit(graph("a = Sin(x) y = Neg(a)"), graph("other = Cos(x) y = Neg(other)"))
    assert found["value"] == "y" and "no counterpart to compare: the Sin node that computes 'a'" in found["remarks"][0]


@pytest.mark.parametrize("form", FORMS)
def test_a_rule_that_differs_on_invalid_inputs(prism, form):
    onnx.save(loss_model([1, 3]), "m.onnx")
    np.savez("in.npz", x=np.ones((1, 3), "f4"), t=np.array([-1]))
    said = prism("decompose", "m.onnx", "-o", "o.onnx", "--loss-form", form, "--verify", "--inputs", "in.npz")[2]
    assert "first part at node 'the_loss'" in said and "applied to it: SoftmaxCrossEntropyLoss." in said


def test_a_compiled_module(prism):
    """With no tolerance, two implementations of Erf differ."""
    onnx.save(graph("a = Neg(x) [inexact] b = Erf(a) y = Neg(b)"), "m.onnx")
    status, _, said = prism("compile", "m.onnx", "-o", "m.vmfb", "--verify", "--rtol", "0", "--atol", "0")
    assert status == 1 and "first part at node 'inexact' (Erf)" in said


def test_a_model_that_magnifies_rounding_is_said_to(verify):
    chaotic, near = "b = Mul(a, huge) y = Sin(b)", ", float huge = {1e7}, float near = {1.0000002}"
    assert (
        "in their last bit"
        in verify(*(graph(f"{a} {chaotic}", near) for a in ("a = Abs(x)", "c = Abs(x) a = Mul(c, near)"))).said
    )
    assert "in their last bit" not in verify(graph("y = Sin(x)"), graph("y = Cos(x)")).said
