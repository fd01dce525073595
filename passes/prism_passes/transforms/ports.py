"""Passes that change what a model takes and gives."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOATS, Array, TensorType
from prism_passes.errors import ModelError, UsageError, suggestion
from prism_passes.rules.idioms import flat, scalar, select
from prism_passes.transforms.formulas import formula_at
from prism_passes.transforms.passes import Pass, Pipeline
from prism_passes.transforms.shapes import FixInputShapes, input_named


@dataclass(frozen=True)
class Specialize(Pipeline[None]):
    """The part of a model that the user wants, for the inputs that they will give it."""

    input_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    input_values: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    name = "specialize"

    def __bool__(self) -> bool:
        return bool(self.input_shapes or self.input_values or self.outputs is not None)

    def passes(self, program: Program) -> Iterator[Pass[Any]]:
        if self.outputs is not None:
            yield KeepOutputs(self.outputs)
        gone = set(program.main.dropped_inputs)
        for fix, given in (FixInputValues, self.input_values), (FixInputShapes, self.input_shapes):
            if given:
                yield fix(
                    {name: x for name, x in given.items() if name not in gone} if isinstance(given, Mapping) else given
                )


@dataclass(frozen=True)
class KeepOutputs(Pass[None], name="keep-outputs"):
    """Make these values the only outputs, and remove the nodes and the inputs that they do not need."""

    outputs: Sequence[str] = ()

    def apply(self, program: Program) -> None:
        main, names = program.main, self.outputs.split(",") if isinstance(self.outputs, str) else self.outputs
        computed = [value for node in main.body.nodes() for value in node.results if value in program.names]
        values = {program.names[value]: value for value in computed} | dict(
            zip(main.result_names, main.body.results, strict=True)
        )
        for name in names or [""]:
            if name not in values:
                hint = suggestion(name, values) or f"; its outputs are {', '.join(main.result_names)}"
                raise UsageError(f"{program.file} computes no value '{name}'{hint}")
        analyze(program)  # an output has to state its type
        main.set_results([values[name] for name in dict.fromkeys(names)], [*dict.fromkeys(names)])
        for node in reversed(main.body.nodes(structural=True)):
            if node.is_dead:
                node.erase()
        for argument in [argument for argument in main.body.arguments if not program.is_used(argument)]:
            main.erase_argument(argument)


@dataclass(frozen=True)
class FixInputValues(Pass[None], name="fix-input-values"):
    """Make inputs constants."""

    input_values: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, program: Program) -> None:
        if not isinstance(self.input_values, Mapping):
            raise UsageError(f"input_values must be a dict, not {type(self.input_values).__name__}")
        main = program.main
        for name, value in self.input_values.items():
            argument, declared = input_named(program, name)
            constant = Builder(main.body.nodes(structural=True)[0]).constant(_as_input(name, value, declared))
            program.replace(argument, constant.results[0])
            program.names[argument] = name
            main.erase_argument(argument)


def _as_input(name: str, value: Any, declared: TensorType) -> Array:
    """One number fills an input whose shape is static."""
    try:
        with np.errstate(all="ignore"):
            array = (given := np.asarray(value)).astype(declared.dtype)
        is_held = given.dtype.kind in "biuf" and (declared.dtype.kind not in "biu" or np.array_equal(array, given))
    except (OverflowError, TypeError, ValueError):
        is_held = False
    if is_held and not array.ndim:
        array = np.full([1 if size is None else size for size in declared.shape or ()], array)
    if not is_held or not declared.merged(TensorType.of_array(array)):
        raise UsageError(f"input '{name}' is {declared.described()}, which the value {value!r} does not fit")
    return array


@dataclass(frozen=True)
class ComputeConstantOutputs(Pass[None], name="compute-constant-outputs"):
    """Make each constant output seem to depend on the inputs, for toolchains that lose those."""

    def apply(self, program: Program) -> None:
        end, known = program.main.body.terminator, analyze(program).values
        assert end is not None
        fixed = [x in known or program.constant(x) is not None for x in end.operands]
        tensors = map(program.tensor_type, end.operands)
        computed = (
            x
            for x, is_fixed, t in zip(end.operands, fixed, tensors, strict=True)
            if not is_fixed and t and t.dtype in FLOATS and t.rank
        )
        if not any(fixed) or (source := next(computed, None)) is None:
            return
        with formula_at(end) as x:
            first, results = flat(x(source)).slice(0, 0, 1), []
            never = scalar(first < first)
            for value in itertools.compress(end.operands, fixed):
                results.append(select(never, x(value), x(value)))
                never &= never  # or equal outputs would be merged
            written = x.write(results)
        for index, value in zip(itertools.compress(itertools.count(), fixed), written, strict=False):
            program.names.pop(end.operands[index], None)
            program.names[value] = program.main.result_names[index]
            end.set_operand(index, value)


@dataclass(frozen=True)
class DropZipMaps(Pass[None], name="drop-zipmaps"):
    """Give the scores of a classifier as a matrix, and not as a map from class to score for each row."""

    def apply(self, program: Program) -> None:
        main = program.main
        for node in [node for node in main.body.nodes() if str(node.operator) == "ai.onnx.ml.ZipMap"]:
            names = [name for name, x in zip(main.result_names, main.body.results, strict=True) if x == node.results[0]]
            if program.users(node.results[0]) != [main.body.terminator] * len(names):
                raise ModelError(node.diagnostic("other nodes read its maps; export the model with zipmap=False"))
            program.warnings += [
                node.diagnostic(f"the output '{name}' is now a matrix, with a column for each class", "warning")
                for name in names
            ]
            program.names.pop(node.results[0], None)
            node.replace_with(node.operands)
            program.statistics[self.name] += 1
