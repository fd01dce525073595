"""Choosing what to differentiate by."""

import fnmatch
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Weight
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOATS, Array, TensorType
from prism_passes.errors import Diagnostic, Place, UsageError, printable, suggestion
from prism_passes.training.ports import named_values

_SAMPLED_LINES = 48


def initializers(program: Program) -> dict[str, Value]:
    """An input with a default value is one too."""
    body = program.main.body
    defaults = {tensor.name for tensor in body.source.initializer} if body.source else set()
    values = [value for value in body.arguments if program.names[value] in defaults]
    values += [node.results[0] for node in body.nodes() if node.is_initializer]
    return {program.names[value]: value for value in values if value in program.names}


def _float_type(program: Program, value: Value) -> TensorType | None:
    return tensor if (tensor := program.tensor_type(value)) and tensor.dtype in FLOATS else None


def sources(program: Program) -> dict[str, Value]:
    return {program.names[value]: value for value in program.main.body.arguments} | initializers(program)


def weights(program: Program, *, with_scalars: bool = False) -> list[str]:
    """A scalar initializer is nearly always a setting, such as an epsilon; and so are the scales of a Resize."""

    def is_weight(value: Value) -> bool:
        tensor, users = _float_type(program, value), program.users(value)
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
            program.replace(value, hidden.results[0])
            node.erase()


def matching(program: Program, patterns: Iterable[str], option: str) -> dict[str, bool]:
    """Each name that a pattern matches, and whether it was given in full.

    A glob ranges over float inputs and initializers. A name in full may be any float value's.
    """
    values = named_values(program)
    candidates = [name for name in sources(program) if _float_type(program, values[name])]
    matches: dict[str, bool] = {}
    for pattern in patterns:
        if pattern in values and option == "--wrt" and not _float_type(program, values[pattern]):
            raise UsageError(printable(f"'{pattern}' is {program.spelling(values[pattern])}, which has no gradient"))
        found = [pattern] if pattern in values else [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]
        if not found:
            problem = f"{option} '{pattern}' matches no float input or initializer of {program.file}"
            raise UsageError(printable(f"{problem}{suggestion(pattern, candidates)}"))
        matches |= {name: matches.get(name, False) or name == pattern for name in found}
    return matches


def split_pairs(
    program: Program, names: Collection[str], loaders: Mapping[str, Callable[[], Array]]
) -> list[Diagnostic]:
    """Warnings about weights that are copies of each other, or transposes: exporters write a tied weight so."""
    values, groups = initializers(program), dict[object, list[str]]()
    for name, value in values.items():
        if name in loaders and (tensor := _float_type(program, value)) and tensor.shape and len(tensor.shape) == 2:
            groups.setdefault((tensor.dtype, frozenset(tensor.shape)), []).append(name)
    samples = {name: _sample(loaders[name]()) for group in groups.values() if len(group) > 1 for name in group}
    by_corners: dict[object, list[str]] = {}
    for key, group in groups.items():
        for name in filter(samples.__contains__, group):
            # Weights that start out as one number, such as 0, are equal without being tied.
            if (array := samples[name]).size and (array != array.flat[0]).any():
                by_corners.setdefault((key, array.flat[0].item(), array.flat[-1].item()), []).append(name)
    warnings = []
    for first, second in (pair for group in by_corners.values() for pair in itertools.combinations(group, 2)):
        a, b = samples[first], samples[second]
        if (first in names or second in names) and (np.array_equal(a, b) or np.array_equal(a, b.T)):
            message = (
                f"'{first}' and '{second}' look like one tied weight that the exporter split, so each gets only its "
                "own part of the gradient; add the two, or export with onnx_prism.torch.export"
            )
            warnings.append(Diagnostic(Place(program.file), message, "warning"))
    return warnings


def _sample(matrix: Array) -> Array:
    """A grid of its elements, so that a weight in a file is hardly read."""
    rows, columns = (np.linspace(0, size - 1, min(size, _SAMPLED_LINES)).astype(int) for size in matrix.shape)
    return np.asarray(matrix[np.ix_(rows, columns)])
