"""Making valid inputs for a model: their shapes, and which distributions their values come from."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.runtime import Compiled
from onnx_prism.verification import distributions
from onnx_prism.verification.distributions import Distribution, Domain, Input
from onnx_prism.verification.oracles.evaluators import EvaluationError, Feeds
from onnx_prism.verification.roles import Role, find_roles, find_thresholds
from prism_passes.dialect.operators import LOSSES
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import TensorType
from prism_passes.dialect.verifier import verify
from prism_passes.errors import ModelError
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.recompose import Recompose

_Shapes = dict[str, tuple[int, ...]]
Layout = Mapping[str, Input]
"""The inputs, at one choice of sizes."""

_MOST_SIZES_FROM_THE_MODEL = 12
_MOST_INPUTS_PROBED_ALONE = 4
_MOST_ELEMENTS = 2**24
_FIRST_IR_VERSION_WITH_DEFAULTS = 4


@dataclass(frozen=True)
class Trial:
    seed: int
    size_choices: Sequence[Sequence[int]]
    """Sizes for the first, second, ... dynamic axis of each input, from the most telling to the most often valid."""
    ignored_share: float

    def feeds(self, layout: Layout, domain: Domain) -> Feeds:
        """An input with a default is left to it."""
        draw = functools.partial(distributions.ordinary, ignored_share=self.ignored_share, domain=domain)
        random = np.random.default_rng(self.seed)
        return {name: draw(random, x) for name, x in layout.items() if not x.default}


TRIALS = (
    Trial(0, [(3, 8, 6, 4), (3, 32), (4,), (3, 224), (1, 32)], 0.3),
    # A mean over many rows hardly moves when an ignored one is counted; over very few it does.
    Trial(1, [(2, 12, 10, 6), (2, 64), (8,), (2, 224), (1, 64)], 1.0),
)
_OTHER_SIZES = {"dynamic sizes of 1": [(1,), (1, 7), (1, 33)], "odd and larger dynamic sizes": [(5, 17, 7, 3), (1, 67)]}


@dataclass(frozen=True)
class Probe:
    description: str
    layout: Layout
    versions: Mapping[str, Sequence[Distribution]]
    """For the inputs that do not get ordinary values."""
    seed: int

    def candidates(self, domain: Domain) -> Iterator[Feeds]:
        """Ever milder, of which the caller takes the first that the original runs on."""
        for level in range(max(map(len, self.versions.values()), default=1)):
            random, feeds = np.random.default_rng([self.seed, level]), {}
            for name, x in self.layout.items():
                if versions := self.versions.get(name):
                    feeds[name] = versions[min(level, len(versions) - 1)](random, x)
                elif not x.default:
                    feeds[name] = distributions.ordinary(random, x, domain=domain)
            yield feeds


class InputMaker:
    def __init__(self, source: Source, candidate: Model | Compiled) -> None:
        self._source = source
        model = source.model()
        # A module has the defaults compiled in, and refuses to be fed them.
        varies_defaults = isinstance(candidate, Model) and model.proto.ir_version >= _FIRST_IR_VERSION_WITH_DEFAULTS
        self._freezes = not varies_defaults
        weights = {tensor.name: functools.partial(model.array, tensor) for tensor in model.proto.graph.initializer}
        program = self._analysed({})
        self._roles = find_roles(program)
        self._dim_names = program.main.dim_names
        self._own_sizes = _sizes_in(program)
        self._types: dict[str, TensorType] = {}
        self._defaults = {name: weights[name] for name in model.input_types() if name in weights}
        for argument in program.main.body.arguments:
            name, declared = program.names[argument], program.tensor_type(argument)
            if declared is not None and declared.dtype != object:
                self._types[name] = TensorType.of_array(weights[name]()) if name in weights else declared
            elif name not in weights:
                raise EvaluationError(f"input '{name}' is not a tensor of numbers, so none can be made for it")
        self._thresholds = _thresholds(source, candidate)
        self._layout = functools.cache(self._layout_at)

    def layouts(self, trial: Trial) -> Iterator[Layout]:
        """Of which the caller takes the first that the model runs on."""
        # At worst, a dynamic size has to equal one that the model fixes elsewhere.
        batch = trial.size_choices[0][0]
        fallbacks = [sizes for size in self._own_sizes for sizes in ((batch, size), (size,))]
        return self._layouts_at((*trial.size_choices, *fallbacks))

    def _layouts_at(self, size_choices: Sequence[Sequence[int]], *, allows_empty: bool = True) -> Iterator[Layout]:
        shapes = dict.fromkeys(tuple(self._shapes(sizes).items()) for sizes in size_choices)
        return (layout for each in shapes if (layout := self._layout(each, allows_empty)) is not None)

    def _layout_at(self, named_shapes: tuple[tuple[str, tuple[int, ...]], ...], allows_empty: bool) -> Layout | None:
        shapes = dict(named_shapes)
        if any(math.prod(shape) > _MOST_ELEMENTS and not self._types[name].is_static for name, shape in named_shapes):
            return None
        try:
            free = {name: shape for name, shape in shapes.items() if not self._roles[name].follows_scores}
            roles = find_roles(program := self._analysed(free))
            if free != shapes:
                shapes = {name: _refined(shape, roles[name]) for name, shape in shapes.items()}
                self._analysed(shapes)
        except ModelError:
            return None
        results = (value for node in program.main.body.nodes() if node.operands for value in node.results)
        if not allows_empty and any(0 in (program.shape(value) or ()) for value in results):
            return None  # the standard says little about empty tensors
        return {
            name: Input(
                self._types[name].dtype, shape, roles[name], self._thresholds.get(name, []), self._defaults.get(name)
            )
            for name, shape in shapes.items()
        }

    def probes(self, layouts: Sequence[Layout], extra: int) -> Iterator[Probe]:
        """Each distribution once, other sizes, and then `extra` random mixtures. The original runs on the layouts."""
        seeds, layout = itertools.count(len(TRIALS)), layouts[-1]
        offered = {name: distributions.probes(x) for name, x in layout.items()}
        # The original may reject most values of one input, which must not spoil the probes of the others.
        fussy = [name for name, x in layout.items() if x.is_whole]
        groups = [[name] for name in fussy[:_MOST_INPUTS_PROBED_ALONE]] + [fussy[_MOST_INPUTS_PROBED_ALONE:]]
        for has_default in False, True:
            groups.append([name for name, x in layout.items() if not x.is_whole and bool(x.default) == has_default])
        for group in groups:
            for kind in dict.fromkeys(kind for name in group for kind in offered[name]):
                versions = {name: offered[name][kind] for name in group if kind in offered[name]}
                yield Probe(_described(dict.fromkeys(versions, kind)), layout, versions, next(seeds))
        for description, size_choices in _OTHER_SIZES.items():
            for other in itertools.islice(self._layouts_at(size_choices, allows_empty=False), 3 if extra else 1):
                if [x.shape for x in other.values()] != [x.shape for x in layout.values()]:
                    yield Probe(description, other, {}, next(seeds))
        random = np.random.default_rng(0)
        for seed in itertools.islice(seeds, extra if layout else 0):
            layout, share = layouts[seed % len(layouts)], random.choice([0.3, 0.6, 1])
            kinds = {name: str(random.choice([*offered[name]])) for name in layout if random.random() < share}
            versions = {name: offered[name][kind] for name, kind in kinds.items()}
            yield Probe(_described(kinds), layout, versions, seed)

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
        program = self._source.program(freeze_defaults=self._freezes)
        for argument in program.main.body.arguments:
            if (name := program.names[argument]) in shapes:
                program.set_type(argument, str(TensorType(self._types[name].dtype, shapes[name])))
        InlineFunctions().run(program)
        Recompose(LOSSES).run(program)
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


def _thresholds(before: Source, after: Model | Compiled) -> dict[str, list[float]]:
    """Only the original says whether NaN and infinities are meant as inputs."""
    found: dict[str, list[float]] = {}
    for source in [before, Source(after.file, after)] if isinstance(after, Model) else [before]:
        with suppress(ModelError):  # a candidate that is not valid shows as that when it is run
            InlineFunctions().run(program := source.program())
            for name, numbers in find_thresholds(program, with_non_finite=source is before).items():
                found[name] = list(dict.fromkeys([*found.get(name, []), *numbers]))
    return found


def _described(kinds: Mapping[str, str]) -> str:
    described = [f"{kind} for '{name}'" for name, kind in kinds.items()]
    if len(described) > 1 and len(set(kinds.values())) == 1:
        return next(iter(kinds.values()))
    return "; ".join(described[:3]) or "other ordinary values"
