"""Making valid inputs for a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_prism.model_files import Source
from onnx_prism.verification.evaluators import EvaluationError, Feeds
from onnx_prism.verification.roles import Role, find_roles
from prism_passes.dialect import types
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array, DType, TensorType
from prism_passes.dialect.verifier import verify
from prism_passes.errors import ModelError
from prism_passes.rules.loss import LOSSES
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.recompose import recompose

_Shapes = dict[str, tuple[int, ...]]
_MOST_SIZES_FROM_THE_MODEL = 12


@dataclass(frozen=True)
class Trial:
    seed: int
    size_choices: Sequence[Sequence[int]]
    """Sizes for the first, second, ... dynamic axis of each input, from the most telling to the most often valid."""
    ignored_share: float


TRIALS = (
    Trial(0, [(3, 8, 6, 4), (3, 32), (4,), (3, 224), (1, 32)], 0.3),
    # A mean over many rows hardly moves when an ignored one is counted; over very few it does.
    Trial(1, [(2, 12, 10, 6), (2, 64), (8,), (2, 224), (1, 64)], 1.0),
)


class InputMaker:
    def __init__(self, source: Source) -> None:
        self._source = source
        program = self._analysed({})
        self._roles = find_roles(program)
        self._dim_names = program.main.dim_names
        self._own_sizes = _sizes_in(program)
        self._types: dict[str, TensorType] = {}
        for argument in program.main.body.arguments:
            name, declared = program.names[argument], program.tensor_type(argument)
            if declared is None or declared.dtype == object:
                raise EvaluationError(f"input '{name}' is not a tensor of numbers, so none can be made for it")
            self._types[name] = declared

    def candidates(self, trial: Trial, *, positive: bool = False) -> Iterator[Feeds]:
        """Inputs for the trial, of which the caller takes the first that the model runs on."""
        # At worst, a dynamic size has to equal one that the model fixes elsewhere.
        batch = trial.size_choices[0][0]
        fallbacks = [sizes for size in self._own_sizes for sizes in ((batch, size), (size,))]
        tried: list[_Shapes] = []
        for sizes in (*trial.size_choices, *fallbacks):
            if (shapes := self._shapes(sizes)) in tried:
                continue
            tried.append(shapes)
            try:
                free = {name: shape for name, shape in shapes.items() if not self._roles[name].follows_scores}
                roles = find_roles(self._analysed(free))
                shapes = {name: _refined(shape, roles[name]) for name, shape in shapes.items()}
                self._analysed(shapes)
            except ModelError:
                continue
            random = np.random.default_rng(trial.seed)
            yield {
                name: _values(random, self._types[name].dtype, shape, roles[name], trial.ignored_share, positive)
                for name, shape in shapes.items()
            }

    def _shapes(self, sizes: Sequence[int]) -> _Shapes:
        """Exporters give equal sizes different names, so the nth dynamic axes of all inputs get the same size."""
        by_name: dict[str, int] = {}
        shapes: _Shapes = {}
        for name, declared in self._types.items():
            role = self._roles[name]
            guessed_rank = 1 if role.index_uses or role.is_class_weight else 2
            shape = list((None,) * guessed_rank if declared.shape is None else declared.shape)
            dynamic = [axis for axis, size in enumerate(shape) if size is None]
            for order, axis in enumerate(dynamic):
                size, dim_name = sizes[min(order, len(sizes) - 1)], self._dim_names.get(name, {}).get(axis)
                shape[axis] = by_name.setdefault(dim_name, size) if dim_name else size
            shapes[name] = tuple(size or 0 for size in shape)
        return shapes

    def _analysed(self, shapes: _Shapes) -> Program:
        """The program with these input shapes and its losses whole. Raises if the shapes do not fit a loss."""
        program = self._source.program(freeze_defaults=True)
        for argument in program.main.body.arguments:
            if (name := program.names[argument]) in shapes:
                program.set_type(argument, str(TensorType(self._types[name].dtype, shapes[name])))
        inline_functions(program)
        recompose(program, kinds=LOSSES)
        verify(program)
        return program


def _sizes_in(program: Program) -> list[int]:
    """Static sizes of the inputs, then of whatever is computed first."""
    values = [*program.main.body.arguments]
    values += [
        value for node in program.main.body.nodes() if node.operands for value in (*node.operands, *node.results)
    ]
    shapes = [tensor.shape or () for value in values if (tensor := program.tensor_type(value))]
    sizes = dict.fromkeys(size for shape in shapes for size in shape if size and 1 < size <= 4096)
    return list(sizes)[:_MOST_SIZES_FROM_THE_MODEL]


def _refined(guess: tuple[int, ...], role: Role) -> tuple[int, ...]:
    implied = role.implied_shape
    if implied is None:
        return guess
    return tuple(guess[min(axis, len(guess) - 1)] if size is None else size for axis, size in enumerate(implied))


def _values(
    random: np.random.Generator, dtype: DType, shape: Sequence[int], role: Role, ignored_share: float, positive: bool
) -> Array:
    if role.index_uses:
        return _indices(random, dtype, shape, role, ignored_share)
    if dtype == types.BOOL and np.prod(shape) == 1:
        return np.full(shape, ignored_share < 1)  # one trial for each branch of an If
    if dtype.kind in "biu":
        # Most likely a mask or a count; and a row of a mask must leave something to attend to.
        mask = np.asarray(random.random(shape) < 0.8)
        mask[(..., slice(1)) if shape else ()] = True
        return mask.astype(dtype)
    values = random.uniform(0.25, 2, shape) if positive or role.is_class_weight else random.normal(0, 2, shape)
    return np.asarray(values).astype(dtype)


def _whole_numbers_of(dtype: DType) -> range:
    if dtype.kind in "iu":
        return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    return range(2) if dtype == types.BOOL else range(-256, 257)  # which even bfloat16 holds


def _indices(
    random: np.random.Generator, dtype: DType, shape: Sequence[int], role: Role, ignored_share: float
) -> Array:
    valid, held = role.valid_indices(), _whole_numbers_of(dtype)
    start, stop = max(valid.start, held.start), min(valid.stop, held.stop)
    indices = np.asarray(random.integers(start, max(stop, start + 1), shape))
    label = role.ignored_label()
    if label is not None and indices.size and np.array(label).astype(dtype) == label:
        ignored = np.asarray(random.random(shape) < ignored_share)
        if indices.size > 1:  # one of each, at the end, where shifting a language model's labels keeps them
            ignored.flat[-2:] = True, False
            indices.flat[-1] += indices.flat[-1] == label and label + 1 < stop
        indices[ignored] = label
    return indices.astype(dtype)
