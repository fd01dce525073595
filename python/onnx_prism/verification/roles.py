"""What a model does with each input, which decides the values and the shape that are valid for it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.rules.loss import LOSSES

# Operators that pass elements on unchanged, and the inputs that those come from.
_FIRST_INPUT = (
    *("Cast", "CastLike", "Clip", "Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Mod", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_CARRIERS = {
    **dict.fromkeys(_FIRST_INPUT, slice(1)),
    **dict.fromkeys(("Concat", "Max", "Min"), slice(None)),
    "Where": slice(1, None),
}
_LIMIT_WHEN_UNKNOWN = 2


@dataclass(frozen=True)
class IndexUse:
    valid: range
    ignored: int | None


@dataclass
class Role:
    index_uses: list[IndexUse] = field(default_factory=list)
    is_class_weight: bool = False
    follows_scores: bool = False
    """Whether the input goes straight into a loss, whose scores then fix its shape."""
    implied_shape: tuple[int | None, ...] | None = None

    def valid_indices(self) -> range:
        return range(max(use.valid.start for use in self.index_uses), min(use.valid.stop for use in self.index_uses))

    def ignored_label(self) -> int | None:
        """A value that some loss ignores, and that no other use of the input is broken by."""
        for label in [use.ignored for use in self.index_uses if use.ignored is not None]:
            if all(use.ignored == label or label in use.valid for use in self.index_uses):
                return label
        return None


def find_roles(program: Program) -> dict[str, Role]:
    roles: dict[str, Role] = defaultdict(Role)
    for node in program.main.body.walk():
        if node.is_a(*LOSSES, "Gather", "GatherElements", "OneHot"):
            limit, ignored = _limit(node) or _LIMIT_WHEN_UNKNOWN, node.attribute("ignore_index")
            for name, added in _inputs_behind(program, node.operands[0 if node.is_a("OneHot") else 1]):
                use = IndexUse(range(-added, limit - added), None if ignored is None else ignored - added)
                roles[name].index_uses.append(use)
        if node.is_a(*LOSSES):
            _add_shapes_and_weights(node, roles)
    return roles


def _limit(node: Node) -> int | None:
    if node.is_a("OneHot"):
        return _whole_number(node.program, node.operands[1])
    table = node.program.tensor_type(node.operands[0])
    return table.size(1 if node.is_a(*LOSSES) else node.attribute("axis")) if table else None


def _add_shapes_and_weights(loss: Node, roles: dict[str, Role]) -> None:
    program, (scores, *others) = loss.program, loss.inputs
    shape = scores_type.shape if (scores_type := program.tensor_type(scores)) else None
    for value, implied in zip(others, (shape and shape[:1] + shape[2:], shape and shape[1:2]), strict=False):
        while (producer := program.producer(value)) and producer.is_a("Cast", "Identity"):
            value = producer.operands[0]
        if value in program.main.body.arguments:
            roles[program.names[value]].follows_scores = True
            roles[program.names[value]].implied_shape = implied
    for weights in others[1:]:
        for name, _ in _inputs_behind(program, weights):
            roles[name].is_class_weight = True


def _inputs_behind(program: Program, value: Value) -> Iterator[tuple[str, int]]:
    """Each input whose elements reach the value, and the constant that is added to them on the way."""
    arguments, seen, pending = set(program.main.body.arguments), set(), [(value, 0)]
    while pending:
        value, added = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if value in arguments:
            yield program.names[value], added
        elif (producer := program.producer(value)) and producer.is_a(*_CARRIERS):
            pending += [(operand, added) for operand in producer.operands[_CARRIERS[producer.operator.kind]]]
        elif producer and producer.is_a("Add", "Sub"):
            left, right = producer.operands
            if (number := _whole_number(program, right)) is not None:
                pending.append((left, added + (number if producer.is_a("Add") else -number)))
            elif producer.is_a("Add") and (number := _whole_number(program, left)) is not None:
                pending.append((right, added + number))


def _whole_number(program: Program, value: Value) -> int | None:
    constant = program.constant(value)
    is_number = constant is not None and constant.size == 1 and constant.dtype.kind in "iuf"
    return int(constant.item()) if constant is not None and is_number and constant.item() % 1 == 0 else None
