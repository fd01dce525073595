"""Cancelling the Reshapes and Casts that meet where neighbours were each rewritten in fewer axes or another type."""

from contextlib import suppress

import numpy as np

from prism_passes import limits
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import BOOL, FLOAT32, INT32, INT64, Array
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.fallbacks import EXACT_IN_FLOATS
from prism_passes.rewrite.folding import FOLDABLE, evaluate
from prism_passes.rewrite.planner import Planner

_RESHAPING = "Flatten", "Reshape", "Squeeze", "Unsqueeze"


def cancel_conversions(program: Program, planner: Planner) -> None:
    """What the model itself had stays, unless the target objects to it."""

    def is_free(node: Node) -> bool:
        is_typed = all(map(program.tensor_type, node.operands))
        return is_typed and (node.source is None or bool(planner.objection(Call.of_node(node))))

    whole = _whole_numbers(program)
    for node in list(program.walk()):
        if node.erased or not node.is_a("Cast", *_RESHAPING) or (inner := program.producer(node.operands[0])) is None:
            continue
        if inner.is_a("Cast", *_RESHAPING) and (is_free(node) or is_free(inner)):
            merged = _merged_casts(inner, node, inner in whole) if node.is_a("Cast") else _merged_reshapes(inner, node)
            if merged is not None:
                node.supersede(merged)
    for node in list(program.walk()):
        if not node.erased and node.operands and node.is_a(*FOLDABLE) and is_free(node):
            _fold(node)
    first_of: dict[object, Node] = {}
    for node in [node for node in program.walk() if node.source is None and node.is_a("Cast", "Reshape")]:
        first = first_of.setdefault((node.signature, node.operands[0]), node)
        is_settled = node.is_a("Cast") or None not in (program.shape(node.results[0]) or [None])
        if first is not node and is_settled and first.precedes(node):
            node.supersede(*first.results)


def _fold(node: Node) -> None:
    """Arithmetic on indices, and conversions. Other nodes may read a weight, which has to stay one."""
    program, producers = node.program, [node.program.producer(x) for x in node.inputs if x is not None]
    tensors = list(filter(None, map(program.tensor_type, node.operands)))
    if not all(x and x.is_a("Constant") for x in producers) or any(
        x.dtype.itemsize < 4 and x.dtype != BOOL for x in tensors
    ):
        return
    if all(x.dtype.kind in "biu" for x in tensors) or (
        node.is_a("Cast", "Reshape") and not any(x and x.weight for x in producers)
    ):
        arrays = [None if x is None else _contents(x, program) for x in node.inputs]
        with suppress(Refusal):
            if (array := evaluate(Call.of_node(node), arrays, limits.LARGEST_FOLDED_VALUE)) is not None:
                node.supersede(Builder(node).constant(array).results[0])


def _contents(value: Value, program: Program) -> Array | None:
    producer = program.producer(value)
    return producer.weight.load() if producer and producer.weight else program.constant(value)


def _whole_numbers(program: Program) -> set[Node]:
    """The nodes whose floats stand for integers, and the new Casts that turn those back."""
    found: set[Node] = set()

    def is_whole(value: Value | None) -> bool:
        tensor = None if value is None else program.tensor_type(value)
        return value is None or (tensor is not None and tensor.dtype.kind in "biu") or program.producer(value) in found

    for node in (node for node in program.walk() if node.source is None):
        if node.constant is not None and node.constant.dtype == FLOAT32:
            found.update([node] * np.array_equal(node.constant, np.round(node.constant)))
        elif node.is_a("Cast", *EXACT_IN_FLOATS) and all(map(is_whole, node.inputs)):
            found.add(node)
    return found


def _merged_casts(inner: Node, outer: Node, is_whole: bool) -> Value | None:
    """There and back again."""
    first, middle, last = map(outer.program.tensor_type, (inner.operands[0], *inner.results[:1], *outer.results))
    if not (inner.is_a("Cast") and first and middle and last) or first.dtype != last.dtype:
        return None
    is_lossless = first.dtype.kind == middle.dtype.kind and np.can_cast(first.dtype, middle.dtype)
    is_restoring = is_whole and first.dtype == FLOAT32 and middle.dtype in (INT32, INT64)
    return inner.operands[0] if is_lossless or is_restoring or first.dtype == BOOL else None


def _merged_reshapes(inner: Node, outer: Node) -> Value | None:
    """One to a dynamic shape stays, since it may be there to fail."""
    program = outer.program
    source, middle, result = map(program.tensor_type, (inner.operands[0], inner.results[0], outer.results[0]))
    if inner.is_a("Cast") or not (source and middle and middle.is_static and result and result.is_static):
        return None
    if 0 in (result.shape or ()):
        return None
    if source == result:
        return inner.operands[0]
    builder = Builder(outer)
    shape = builder.constant(np.array(result.shape, INT64)).results[0]
    merged = builder.add(program.operator("Reshape"), [inner.operands[0], shape], [str(result)], name=outer.name)
    merged.doc_string = outer.doc_string
    return merged.results[0]
