"""PyTorch's options for an embedding, which ONNX's Gather lacks."""

import functools
import re
from collections.abc import Collection, Mapping
from numbers import Integral

from prism_passes.autodiff.emission import Emitter, named_values
from prism_passes.autodiff.origins import embedding_option
from prism_passes.autodiff.stability import stable_rule, with_function
from prism_passes.dialect.annotations import PADDING_IDX, SCALE_GRAD_BY_FREQ, annotate
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import ModelError, Refusal, UsageError, suggestion
from prism_passes.rewrite import Tensor, op
from prism_passes.rewrite.rule import Gradient, gradient_for
from prism_passes.rules.tensors.gradients import embedding_gradient, is_row


def apply_options(
    program: Program, padding_idx: Mapping[str, int], masked: Collection[str], scaled: Collection[str]
) -> None:
    """Each is by the name of a table, and holds for every look-up in it."""
    for table, row in padding_idx.items():
        for node in _look_ups(program, table):
            tensor = program.tensor_type(node.operands[0])
            rows = tensor.size(0) if tensor else None
            if not isinstance(row, Integral) or (rows is not None and not -rows <= int(row) < rows):
                count = "" if rows is None else f", which has {rows} rows"
                raise UsageError(f"the padding index {row!r} is not a row of '{table}'{count}")
            annotate(node, PADDING_IDX, str(int(row)))
    for table in scaled:
        for node in _look_ups(program, table):
            annotate(node, SCALE_GRAD_BY_FREQ, "1")
    for table in masked:
        for node in _look_ups(program, table):
            _mask(node, table)


def _look_ups(program: Program, table: str) -> list[Node]:
    def readers(value: Value) -> list[Node]:
        users = [user for user in program.users(value) if user.operands[0] == value]
        copies = [user.results[0] for user in users if user.is_a("Cast", "Identity")]
        return [*filter(is_look_up, users), *(node for copy in copies for node in readers(copy))]

    values = named_values(program)
    if table in values and (nodes := readers(values[table])):
        return nodes
    tables = [name for name, value in values.items() if readers(value)]
    hint = suggestion(table, tables) or (f"; its tables are {', '.join(tables[:8])}" if tables else "")
    raise UsageError(f"no Gather in {program.file} looks up the rows of a table '{table}'{hint}")


def is_look_up(node: Node) -> bool:
    if not node.is_a("Gather") or (table := node.program.tensor_type(node.operands[0])) is None:
        return False
    return "float" in table.dtype.name and node.attribute("axis") in (0, -(table.rank or 0))


def has_options(node: Node) -> bool:
    is_embedding = node.operator.kind in ("ATen", "Gather")
    return is_embedding and any(embedding_option(node, key) for key in (PADDING_IDX, SCALE_GRAD_BY_FREQ))


def _options(node: Node) -> tuple[int | None, bool]:
    row, is_scaled = embedding_option(node, PADDING_IDX), embedding_option(node, SCALE_GRAD_BY_FREQ)
    if row is not None and not re.fullmatch(r"-?\d{1,18}", row):
        raise Refusal(f"its padding index is {row!r}, not a number", "give it with --padding-idx")
    if is_scaled not in (None, "0", "1"):
        raise Refusal(f"its scale_grad_by_freq is {is_scaled!r}, not 0 or 1", "make it a constant")
    return None if row is None else int(row), is_scaled == "1"


def _mask(node: Node, table: str) -> None:
    program, looked_up = node.program, node.results[0]
    try:
        row, _ = _options(node)
    except Refusal as refusal:
        raise ModelError(node.diagnostic(refusal)) from None
    if row is None:
        raise UsageError(f"masking '{table}' needs its padding row; give --padding-idx {table}=ROW")
    nodes = program.main.body.nodes(structural=True)
    if node not in nodes:
        raise ModelError(node.diagnostic("its rows cannot be masked inside a subgraph; look them up outside"))
    readers = program.users(looked_up)
    (masked,) = Emitter(program, nodes[nodes.index(node) + 1]).apply(
        lambda rows, weights, ids: op.Where(is_row(ids, weights, row), 0, rows),
        [looked_up, *node.operands],
        f"{node.name or table}/mask_padding",
    )
    for reader in readers:
        reader.replace_operand(looked_up, masked)
    if looked_up in program.names:
        program.names[masked] = program.names.pop(looked_up)


def gradient_of_node(node: Node) -> Gradient | None:
    """The operator's rule, unless the node has options or neighbours that call for another."""
    if (rule := gradient_for(node.operator)) is None:
        return None
    options = _options(node) if is_look_up(node) else (None, False)
    return stable_rule(node, rule) if options == (None, False) else _with_options(rule, *options)


@functools.lru_cache(maxsize=256)
def _with_options(plain: Gradient, padding_idx: int | None, by_frequency: bool) -> Gradient:
    def of_embedding(dy: Tensor, y: Tensor, table: Tensor, ids: Tensor, *, axis: int) -> Tensor:
        return embedding_gradient(dy, table, ids, padding_idx, by_frequency)

    return with_function(plain, of_embedding)
