"""What a model does with each input, which decides the values that are valid for it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prism_passes.dialect.program import Program, Value
from prism_passes.rules.loss import LOSSES

# Operators that pass elements on unchanged, and the inputs that those come from.
_FIRST_INPUT = (
    *("Cast", "CastLike", "Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_CARRIERS = dict.fromkeys(_FIRST_INPUT, slice(1)) | {"Concat": slice(None), "Where": slice(1, None)}


@dataclass(frozen=True)
class IndexUse:
    limit: int | None
    ignore_index: int | None = None


@dataclass
class Role:
    index_uses: list[IndexUse] = field(default_factory=list)
    is_class_weight: bool = False
    class_count: int | None = None
    """For class weights that go straight into a loss."""

    def limit(self, if_unknown: int) -> int:
        return min(if_unknown if use.limit is None else use.limit for use in self.index_uses)

    def ignored_label(self) -> int | None:
        """A value that some loss ignores, and that no other use of the input is broken by."""
        candidates = [use.ignore_index for use in self.index_uses if use.ignore_index is not None]
        for label in candidates:
            if all(use.ignore_index == label or 0 <= label < (use.limit or 0) for use in self.index_uses):
                return label
        return None


def find_roles(program: Program) -> dict[str, Role]:
    roles: dict[str, Role] = defaultdict(Role)
    for node in program.main.body.walk():
        if not node.is_a(*LOSSES, "Gather", "GatherElements"):
            continue
        table, indices, *weights = node.inputs
        table_type = program.tensor_type(table)
        is_loss = node.is_a(*LOSSES)
        limit = table_type.size(1 if is_loss else node.attribute("axis")) if table_type else None
        for name in _inputs_behind(program, indices):
            roles[name].index_uses.append(IndexUse(limit, node.attribute("ignore_index")))
        for weight in weights:
            for name in _inputs_behind(program, weight):
                roles[name].is_class_weight = True
                roles[name].class_count = limit if program.producer(weight) is None else None
    return roles


def _inputs_behind(program: Program, value: Value) -> Iterator[str]:
    arguments, seen, pending = set(program.main.body.arguments), set(), [value]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in arguments:
            yield program.names[value]
        elif (producer := program.producer(value)) and producer.is_a(*_CARRIERS):
            pending += producer.operands[_CARRIERS[producer.operator.kind]]
