"""The kernel takes over a decomposed loss only when that changes no result."""

import copy

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_prism
from onnx_prism.io.model_files import Source
from prism_passes.dialect.text import print_program
from prism_passes.transforms.recompose import Recompose
from support import (
    FORMS,
    assert_same_outputs,
    declare,
    loss_model,
    lowered_text,
    parse,
    run_onnxruntime,
)

FEEDS = {
    "x": np.random.default_rng(0).normal(size=(6, 5)).astype("f4"),
    "t": np.array([0, 1, -100, 4, 3, 1]),
    "w": np.arange(1, 6, dtype="f4"),
}


def check_compiled(model, feeds, *, kernels):
    assert lowered_text(model).count("a label is outside") == kernels
    assert_same_outputs(onnx_prism.compile(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5, atol=1e-6)


def recomposed_text(model):
    program = Source.open(model).program()
    Recompose().run(program)
    return print_program(program)


def decomposed(form):
    return onnx_prism.decompose(loss_model(["N", 5], weighted=True, ignore_index=-100), loss_form=form)


@pytest.mark.parametrize("form", FORMS)
def test_no_edit_of_a_decomposed_form_goes_unnoticed(form):
    def edits():
        for index, node in enumerate(decomposed(form).graph.node):
            model = decomposed(form)
            edited = model.graph.node[index]
            if node.op_type == "Constant" and (value := numpy_helper.to_array(node.attribute[0].t)).ndim == 0:
                edited.attribute[0].t.CopyFrom(numpy_helper.from_array(np.nan_to_num(value) + value.dtype.type(1)))
            elif node.op_type in ("Greater", "Less", "Div", "Where"):
                edited.input[-2:] = node.input[-1], node.input[-2]
            elif replacement := {"Mul": "Add", "And": "Or", "Neg": "Abs", "Not": "Identity"}.get(node.op_type):
                edited.op_type = replacement
            else:
                continue
            yield node, model

    original, count = recomposed_text(decomposed(form)), 0
    for node, model in edits():
        assert recomposed_text(model) != original, node
        count += 1
    assert count >= 15


@pytest.mark.parametrize("form", FORMS)
def test_an_edited_form_is_compiled_operator_by_operator(form):
    model = decomposed(form)
    next(node for node in model.graph.node if node.op_type == "Mul").op_type = "Add"
    check_compiled(model, FEEDS, kernels=0)


def test_an_inner_value_that_is_also_an_output_survives():
    model = decomposed("onehot")
    model.graph.output.append(
        declare(next(n.output[0] for n in model.graph.node if n.op_type == "OneHot"), "f4", ["N", 5])
    )
    check_compiled(model, FEEDS, kernels=1)


def test_two_losses_that_share_their_labels():
    model = parse("""g (float[N,5] x, int64[N] t, float[5] w) => (float both) {
        first = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, t, w)
        flipped = Neg(x)
        second = SoftmaxCrossEntropyLoss<ignore_index=-100, reduction="sum">(flipped, t)
        both = Div(second, first)
    }""")
    check_compiled(onnx_prism.decompose(model), FEEDS, kernels=2)


def test_labels_that_are_computed_from_the_log_probabilities():
    model = parse("""g (float[N,5] x) => (float loss, float[N,5] log_prob) {
        log_prob = LogSoftmax<axis=-1>(x)
        t = ArgMax<axis=1, keepdims=0>(log_prob)
        loss = NegativeLogLikelihoodLoss(log_prob, t)
    }""")
    assert "flow.dispatch @kernels::@cross_entropy" in lowered_text(model)
    check_compiled(model, {"x": FEEDS["x"]}, kernels=1)


@pytest.mark.parametrize(("opset", "axis"), [(18, 2), (12, 1)], ids=["another axis", "flattened by opset 12"])
def test_a_log_softmax_over_more_than_the_classes_is_not_fused(opset, axis):
    model = parse(
        f"""g (float[2,5,3] x, int64[2,3] t) => (float loss) {{
            log_prob = LogSoftmax<axis={axis}>(x)
            loss = NegativeLogLikelihoodLoss(log_prob, t)
        }}""",
        opset,
    )
    assert "flow.dispatch @kernels::@softmax" in lowered_text(model)
    check_compiled(model, {"x": FEEDS["x"].reshape(2, 5, 3), "t": abs(FEEDS["t"].reshape(2, 3)) % 5}, kernels=1)


@pytest.mark.parametrize("shape", [None, ["N", "C"]], ids=["rank", "class count"])
@pytest.mark.parametrize("form", FORMS)
def test_shapes_that_became_known_after_decomposing(form, shape):
    model = onnx_prism.decompose(loss_model(shape, weighted=True, ignore_index=-100), loss_form=form)
    for info, known in zip(model.graph.input, loss_model([6, 5], weighted=True).graph.input, strict=True):
        info.CopyFrom(known)
    assert "flow.dispatch @kernels::@cross_entropy" in lowered_text(model)


def test_log_probabilities_are_stored_only_if_they_are_used():
    unused = loss_model(["N", 5], log_prob=True)
    used = lowered_text(copy.deepcopy(unused))
    del unused.graph.output[1]
    assert lowered_text(unused) == lowered_text(loss_model(["N", 5]))
    assert "vector.maskedstore" in used
    assert "vector.maskedstore" not in lowered_text(unused)
