"""Choosing what to differentiate by."""

import fnmatch
from collections.abc import Collection, Iterable

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Weight
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOATS, TensorType
from prism_passes.errors import UsageError, suggestion
from prism_passes.training.ports import named_values


def initializers(program: Program) -> dict[str, Value]:
    """An input with a default value is one too."""
    body = program.main.body
    defaults = {tensor.name for tensor in body.source.initializer} if body.source else set()
    values = [value for value in body.arguments if program.names[value] in defaults]
    values += [node.results[0] for node in body.nodes() if node.is_initializer]
    return {program.names[value]: value for value in values if value in program.names}


def float_type(program: Program, value: Value) -> TensorType | None:
    return tensor if (tensor := program.tensor_type(value)) and tensor.dtype in FLOATS else None


def sources(program: Program) -> dict[str, Value]:
    return {program.names[value]: value for value in program.main.body.arguments} | initializers(program)


def weights(program: Program, *, with_scalars: bool = False) -> list[str]:
    """A scalar initializer is nearly always a setting, such as an epsilon; and so are the scales of a Resize."""

    def is_weight(value: Value) -> bool:
        tensor, users = float_type(program, value), program.users(value)
        is_scale = all(user.is_a("Resize", "Upsample") and user.operands[0] != value for user in users)
        return bool(tensor and (tensor.rank or with_scalars)) and not is_scale

    return [name for name, value in initializers(program).items() if is_weight(value)]


def hide_contents(program: Program, names: Collection[str]) -> None:
    """Or a pass would fold a small parameter into another constant, where no gradient finds it."""
    for name, value in named_values(program).items():
        node = program.producer(value)
        if name in names and node and (array := node.constant) is not None:
            hidden = Builder(node).weight(Weight(TensorType.of_array(array), array.copy))
            hidden.is_initializer, hidden.source = node.is_initializer, node.source
            node.replace_with(hidden.results)


def matching(program: Program, patterns: Iterable[str], option: str) -> dict[str, bool]:
    """Each name that a pattern matches, and whether it was given in full.

    A glob ranges over float inputs and initializers. A name in full may be any float value's.
    """
    values = named_values(program)
    candidates = [name for name in sources(program) if float_type(program, values[name])]
    matches: dict[str, bool] = {}
    for pattern in patterns:
        if pattern in values and option == "--wrt" and not float_type(program, values[pattern]):
            raise UsageError(f"'{pattern}' is {program.described_type(values[pattern])}, which has no gradient")
        found = [pattern] if pattern in values else [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]
        if not found:
            problem = f"{option} '{pattern}' matches no float input or initializer of {program.file}"
            raise UsageError(f"{problem}{suggestion(pattern, candidates)}")
        matches |= {name: matches.get(name, False) or name == pattern for name in found}
    return matches
