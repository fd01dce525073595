"""Checking gradients against central differences, in float64 on onnx's evaluator."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import numpy.typing as npt

from onnx_prism.api.gradients import Names, differentiated
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.runtime import check_names
from onnx_prism.training.in_float64 import MISCOMPUTED, evaluator, widened
from prism_passes.autodiff.embeddings import has_options
from prism_passes.dialect.annotations import is_annotated
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array
from prism_passes.errors import Diagnostic, ModelError, Place, first_line
from prism_passes.rewrite.rule import ATEN
from prism_passes.transforms.decompose import Decompose

_STEPS = (1e-6, 1e-8, 1e-4)
"""The first is best for a smooth function. A smaller one crosses fewer kinks, and a larger one rounds less."""
_MOST_ELEMENTS_ONE_BY_ONE = 16
_RANDOM_DIRECTIONS = 3


def check_grad(
    model: ModelLike,
    feeds: Mapping[str, npt.ArrayLike],
    *,
    of: str | None = None,
    wrt: Names | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> dict[str, float]:
    """Compare what `grad` gives for the model, at these inputs and in float64, with central differences.

    `wrt` defaults to each float input and initializer that a gradient reaches. Returns the largest difference for each,
    and raises `Error` if one is over `atol` plus `rtol` times the length of that gradient.
    """
    source = Source.open(model)
    program, outcome = differentiated(
        lambda: _without_annotations(source), of=of, wrt=wrt or "*", weights_as_stored=True
    )
    Decompose(ops=MISCOMPUTED).run(program)
    both = source.export(program)
    both.embed_external_data()
    arrays, random = _point(both, feeds, outcome.new_inputs), np.random.default_rng(0)
    if inner := [name for name in outcome.parameters if name not in arrays]:
        raise ModelError.about(source.file, f"'{inner[0]}' cannot be varied; check an input or an initializer")
    try:
        forward = evaluator(both.proto, [outcome.of])
        seed = random.normal(size=forward(arrays)[0].shape) if outcome.new_inputs else np.ones(())
        backward = evaluator(both.proto, outcome.gradients)
        gradients = backward(arrays | dict.fromkeys(outcome.new_inputs, seed))
    except Exception as error:  # the evaluator has no base class for its errors
        raise ModelError.about(source.file, f"onnx's evaluator cannot run it in float64: {first_line(error)}") from None

    differences, problems = {}, []
    for name, gradient in zip(outcome.parameters, gradients, strict=True):

        def moved(change: Array, name: str = name) -> Array:
            return forward(arrays | {name: np.asarray(arrays[name] + change)})[0]

        tolerance = atol + rtol * float(np.linalg.norm(gradient))
        if gradient.shape != arrays[name].shape:
            problems.append(f"the gradient of '{name}' is shaped {[*gradient.shape]}, not {[*arrays[name].shape]}")
            continue
        found = [_difference(moved, seed, gradient, each, tolerance) for each in _directions(gradient.shape, random)]
        differences[name] = float(np.max(found, initial=0))
        if not differences[name] <= tolerance:
            off = f"is off by {differences[name]:.3g}, where {tolerance:.3g} is allowed"
            problems.append(
                f"the gradient of '{outcome.of}' by '{name}' {off}; is the input at a kink, or the rule wrong?"
            )
    if problems:
        raise ModelError(*(Diagnostic(Place(source.file), problem) for problem in problems))
    return differences


def _without_annotations(source: Source) -> Program:
    """A padding row or a stop makes the gradient differ from the derivative on purpose."""
    program = source.program()
    Decompose(ops=[f"{ATEN}.ATen"]).run(program)
    for node in program.walk():
        if is_annotated(node) or has_options(node):
            node.origin = None
    return program


def _point(model: Model, feeds: Mapping[str, npt.ArrayLike], seeds: Collection[str]) -> dict[str, Array]:
    graph = model.proto.graph
    arrays = {tensor.name: model.array(tensor) for tensor in graph.initializer}
    inputs = [info.name for info in graph.input if info.name not in seeds]
    check_names(model.file, feeds, [name for name in inputs if name in feeds or name not in arrays])
    return {name: widened(np.asarray(array)) for name, array in {**arrays, **feeds}.items()}


def _directions(shape: tuple[int, ...], random: np.random.Generator) -> Iterator[Array]:
    """A wrong element shows along almost every direction."""
    if (size := math.prod(shape)) <= _MOST_ELEMENTS_ONE_BY_ONE:
        yield from np.eye(size).reshape(size, *shape)
    else:
        yield from random.choice([-1, 1], (_RANDOM_DIRECTIONS, *shape)) * random.uniform(0.5, 1, shape)


def _difference(
    moved: Callable[[Array], Array], seed: Array, gradient: Array, direction: Array, enough: float
) -> float:
    claimed, least = np.sum(gradient * direction), math.inf
    for step in _STEPS:
        above, below = moved(step * direction), moved(-step * direction)
        with np.errstate(invalid="ignore"):  # an infinity that stays has no slope
            slope = np.sum(seed * np.where(above == below, 0, above - below)) / (2 * step)
        if (least := min(least, abs(float(slope - claimed)))) <= enough:
            break
    return least
