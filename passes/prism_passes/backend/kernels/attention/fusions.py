"""Finding attention, as exporters spell it out and as the rules of the attention operators write it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from prism_passes.backend.kernels.activation import Step, exact_number, step_of
from prism_passes.backend.kernels.attention.kernel import LARGEST_HEAD
from prism_passes.backend.kernels.strides import RANK, in_rows, unrepeated, untransposed
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.program import Node, Value
from prism_passes.dialect.types import FLOAT32
from prism_passes.errors import Refusal
from prism_passes.rewrite import require
from prism_passes.rewrite.algebra import Reader
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either, op

_MOST_STEPS, _MOST_MASKS = 6, 3
_scores, _values, _blind = map(Capture, ("scores", "values", "blind"))
_softmax = op.Softmax(_scores).named("softmax")
_weights = either(_softmax, op.Where(op.IsNaN(_softmax).named("nan"), 0, _softmax), op.Where(_blind, 0, _softmax))
_grouped = op.Reshape(op.MatMul(op.Reshape(_weights, ...).named("stacked"), _values), ...)


@dataclass(frozen=True)
class _Scores:
    """A product, and what is done to it before the softmax."""

    product: Node
    steps: tuple[Step, ...] = ()
    masks: tuple[Value, ...] = ()
    is_stacked: bool = False
    """The heads that share a key are rows of one matrix."""


def _readings(value: Value, reader: Reader, room: int = _MOST_STEPS) -> Iterator[_Scores]:
    node = reader.program.producer(value)
    if node is None or not node.operands or not node.only_user or not room:
        return
    if node.is_a("MatMul"):
        yield _Scores(node)
    elif node.is_a("Reshape"):
        yield from (replace(x, is_stacked=True) for x in _readings(node.operands[0], reader, 1) if not x.is_stacked)
    for index, x in enumerate(node.operands):
        step, masks = step_of(node, x, reader), list[Value]()
        if step is None and node.is_a("Add"):
            step, masks = Step("add"), [node.operands[1 - index]]
        elif index and node.is_a("Where"):
            fill, masks = exact_number(node.operands[3 - index], reader, RANK - 2), node.operands[:1]
            step = None if fill is None else Step("keep" if index == 1 else "hide", [fill])
        if step is not None:
            masks = [_unexpanded(mask, x, reader) for mask in masks]
            for inner in _readings(x, reader, room - 1):
                yield replace(inner, steps=(*inner.steps, step), masks=(*inner.masks, *masks))


def _unexpanded(mask: Value, scores: Value, reader: Reader) -> Value:
    node = reader.program.producer(mask)
    return node.operands[0] if node and node.is_a("Expand") and reader.have_same_shape(mask, scores) else mask


@fusion("attention", either(_grouped, op.MatMul(_weights, _values)), domain=KERNELS, literal=True)
def attention(found: Found) -> Fused:
    reader, softmax = found.reader, found.node("softmax")
    found.require_self_contained()
    if (scores := next(_readings(found[_scores], reader), None)) is None:
        raise Refusal("its scores are not a product that only it reads")
    rank, (q, k), v = len(found.shape(_scores) or ()), scores.product.operands, found[_values]
    shapes = [reader.shape(x) or () for x in (q, k, v)]
    require(2 <= rank <= RANK and {*map(len, shapes)} == {rank}, "its operands differ in rank")
    require(softmax.attribute("axis") % rank == rank - 1 and reader.float_type(q) == FLOAT32, "it has no kernel")
    require(all(0 < (x[-1] or 0) <= LARGEST_HEAD for x in shapes[::2]), "its heads are not small and of a fixed size")
    require(len(scores.masks) <= _MOST_MASKS, "it has too many masks")
    require(_blind.name not in found.values or (found.shape(_blind) or (1,))[-1] == 1, "it hides single weights")
    require(scores.is_stacked == ("stacked" in found.values), "it regroups its scores")
    groups = 1
    if scores.is_stacked:
        q, groups = _unstacked(q, scores.product, found)
    (q, q_scale), (k, k_scale) = _unscaled(q, reader), _unscaled(k, reader)
    scale, steps = q_scale * k_scale, list(scores.steps)
    while steps and steps[0].function in ("times", "over") and 2**-20 < abs(steps[0].numbers[0]) < 2**20:
        step = steps.pop(0)
        scale *= step.numbers[0] ** (1 if step.function == "times" else -1)
    (q, q_axes), (v, v_axes) = in_rows(reader.program, q), in_rows(reader.program, v)
    k, k_axes = untransposed(reader.program, k)
    keys, values = unrepeated(k, k_axes, reader), unrepeated(v, v_axes, reader)
    if not scores.is_stacked and keys and values and keys[1] == values[1]:
        (k, groups), (v, _) = keys, values
    attributes = {
        "q_axes": q_axes,
        "k_axes": k_axes,
        "v_axes": v_axes,
        "y_axes": list(range(rank)),
        "groups": groups,
        "scale": float(np.float32(scale)),
        "steps": [step.function for step in steps] or None,
        "numbers": [number for step in steps for number in step.numbers] or None,
        "zeros": "for_nan" if "nan" in found.values else "where_blind" if _blind.name in found.values else None,
    }
    return Fused("attention", [q, k, v, *scores.masks, found.get(_blind)], attributes, named_after=softmax)


def _unscaled(x: Value, reader: Reader) -> tuple[Value, float]:
    node = reader.program.producer(x)
    for operand in node.operands if node and node.is_a("Mul") else ():
        if node and (step := step_of(node, operand, reader)) and 2**-20 < abs(step.numbers[0]) < 2**20:
            return operand, step.numbers[0]
    return x, 1


def _unstacked(stacked: Value, product: Node, found: Found) -> tuple[Value, int]:
    """The queries by head, and how many heads share a key. Each Reshape must only stack those, or undo that."""
    reader, node = found.reader, found.reader.program.producer(stacked)
    require(node and node.is_a("Reshape") and product.only_user, "its queries are not stacked")
    assert node is not None and product.only_user is not None
    by_head = node.operands[0], product.only_user.results[0], found["softmax"], found.nodes[0].results[0]
    shapes = [
        reader.sizes(x) or ()
        for x in (*by_head, stacked, product.results[0], found["stacked"], found.nodes[0].operands[0])
    ]
    require({*map(len, shapes)} == {RANK}, "its queries are not stacked")
    heads, shared = shapes[0][1], shapes[-1][1]
    require(isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared == 0, "its heads vary")
    for (batch, own, rows, width), other in zip(shapes[:4], shapes[4:], strict=True):
        require(own == heads and other == (batch, shared, heads // shared * rows, width), "it regroups its heads")
    kept = [(reader.shape(x) or ())[1:2] for x in (product.operands[1], found[_values])]
    require(kept == [(shared,)] * 2, "its keys or values broadcast")
    return node.operands[0], heads // shared


@fusion("attention", op.Transpose(op["prism.attention"](...).named("heads")), domain=KERNELS, literal=True)
def merged_heads(found: Found) -> Fused:
    node = found.node("heads")
    _, order = untransposed(node.program, found.nodes[0].results[0])
    require(node.only_user and order[-1] == len(order) - 1, "its result is needed as it is, or its rows would scatter")
    kept = {name: node.attribute(name) for name in node.attributes}
    return Fused(
        "attention", node.operands, kept | {"y_axes": [kept["y_axes"][axis] for axis in order]}, named_after=node
    )
