"""Sequences between tensors, for targets and opsets that have none."""

import numpy as np
import onnx
import pytest

import onnx_prism
from support import (
    assert_same_outputs,
    operators_in,
    parse,
    run_onnxruntime,
)

BODIES = {
    "unbind": "s = SplitToSequence<axis = 1, keepdims = 0>(x) a = SequenceAt(s, last) y = Unsqueeze(a, axes)",
    "dynamic chunks": "s = SplitToSequence(x, two) y = SequenceAt(s, last)",
    "run-time position": "s = SplitToSequence<axis = -1>(x, sizes) y = SequenceAt(s, i)",
    "single slices": "s = SplitToSequence(x) y = SequenceAt(s, i)",
    "length": "s = SplitToSequence(x, two) n = SequenceLength(s) f = Cast<to = 1>(n) y = Mul(x, f)",
    "stack": "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
    "dynamic stack": "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
    "dynamic cat": "s = SplitToSequence<keepdims = 0>(x) a = ConcatFromSequence<axis = 0>(s) y = Unsqueeze(a, axes)",
    "one element": "s = SequenceConstruct(x) y = SequenceAt(s, last)",
    "edited": """
        e = SequenceEmpty() m = Neg(x) q = Mul(x, x)
        a = SequenceInsert(e, x) b = SequenceInsert(a, m) c = SequenceInsert(b, q, last) d = SequenceInsert(c, x)
        f = SequenceErase(d) g = SequenceErase(f, zero) y = ConcatFromSequence<axis = -1>(g)
    """,
    "chained": "s = SplitToSequence(x) a = SequenceAt(s, last) t = SplitToSequence<axis = 1>(a) y = SequenceAt(t, two)",
}
CONSTANTS = "int64 zero = {0}, int64 two = {2}, int64 last = {-1}, int64[1] axes = {0}, int64[2] sizes = {1, 3}"


def with_body(body):
    return parse(f"g (float[N, 4] x, int64 i) => (float[A, B] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize("goal", [{"target": "core"}, {"opset": 10}], ids=str)
@pytest.mark.parametrize("name", BODIES)
def test_reads_become_tensors(name, goal):
    model = with_body(BODIES[name])
    decomposed = onnx_prism.decompose(model, **goal)
    assert not any("Sequence" in kind for kind in operators_in(decomposed))
    onnx.checker.check_model(decomposed, full_check=True)
    for rows, position in (3, 1), (6, -2):
        feeds = {"x": np.arange(rows * 4, dtype="f4").reshape(rows, 4), "i": np.array(position)}
        assert_same_outputs(run_onnxruntime(decomposed, feeds), run_onnxruntime(model, feeds), rtol=0)


def appending_loop(reader, element="Add(h, row)"):
    return with_body(f"""
        sizes_of_x = Shape(x) n = Gather(sizes_of_x, zero) empty = SequenceEmpty() start = Gather(x, axes)
        s, final = Loop<body = turn (int64 t, bool go, seq(float) list, float[1, 4] h)
                => (bool on, seq(float) more, float[1, 4] next) {{
            on = Identity(go) row = Gather(x, t) next = Mul(h, row) item = {element} more = SequenceInsert(list, item)
        }}>(n, , empty, start)
        {reader} y = Add(read, final)""")


LOOP_READERS = {
    "stack": "all = ConcatFromSequence<axis = 1, new_axis = 1>(s) read = Squeeze(all, axes)",
    "cat": "read = ConcatFromSequence<axis = 0>(s)",
    "last": "read = SequenceAt(s, last)",
}


@pytest.mark.parametrize("name", LOOP_READERS)
def test_a_list_that_a_loop_appends_to_becomes_a_scan_output(name):
    model = appending_loop(LOOP_READERS[name])
    decomposed, compiled = onnx_prism.decompose(model, opset=11), onnx_prism.compile(model)
    onnx.checker.check_model(decomposed, full_check=True)
    for rows in 1, 5:
        feeds = {"x": np.arange(rows * 4, dtype="f4").reshape(rows, 4), "i": np.array(0)}
        assert_same_outputs(run_onnxruntime(decomposed, feeds), run_onnxruntime(model, feeds), rtol=0)
        assert_same_outputs(compiled.run(feeds), run_onnxruntime(model, feeds), rtol=0)


def test_elements_from_an_if_whose_shape_only_its_branches_show():
    choice = """If<then_branch = a () => (first) { first = ReduceSum(x, axes) },
                    else_branch = b () => (second) { second = Identity(next) }>(go)"""
    model = appending_loop(LOOP_READERS["cat"], element=choice)
    feeds = {"x": np.arange(12, dtype="f4").reshape(3, 4), "i": np.array(0)}
    assert_same_outputs(onnx_prism.compile(model).run(feeds), run_onnxruntime(model, feeds), rtol=0)


def test_a_list_of_growing_elements_is_refused_by_name():
    model = appending_loop(LOOP_READERS["cat"], element="Slice(x, axes, end)")
    body = model.graph.node[4].attribute[0].g
    body.node.insert(0, onnx.helper.make_node("Unsqueeze", ["t", "axes"], ["end"]))
    with pytest.raises(onnx_prism.Error, match=r"ConcatFromSequence.*is a sequence"):
        onnx_prism.decompose(model, target="core")


def test_a_target_that_has_sequences_keeps_them():
    assert "SequenceAt" in operators_in(onnx_prism.decompose(with_body(BODIES["unbind"]), target="onnxruntime"))


@pytest.mark.parametrize("position", ["i", "two"])
def test_an_unknown_or_impossible_position_in_a_list_is_refused_by_name(position):
    with pytest.raises(onnx_prism.Error, match="SequenceAt"):
        onnx_prism.decompose(with_body(f"s = SequenceConstruct(x, x) y = SequenceAt(s, {position})"), target="core")
