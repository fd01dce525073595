"""Whether a toolchain's results are right, at the precision that it computes in."""

import enum
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_prism.io.model import Model, nodes_in
from onnx_prism.toolchains.runner import Answer, Runner
from onnx_prism.verification.comparison import Difference, Tolerance, coarsest, compare, limits_of
from onnx_prism.verification.jitter import Jitter, Noise
from onnx_prism.verification.oracles.evaluators import EvaluationError, Feeds, Outputs, Runtimes
from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT16, FLOAT32, Array, DType
from prism_passes.targets.writing import VERDICTS

# Toolchains approximate functions such as Exp, and round inside fused kernels, where jitter does not reach.
_RTOLS = {FLOAT32: 5e-4, FLOAT16: 2e-2, types.BFLOAT16: 1e-1}
# Integer kernels round otherwise than quantised floats do, by a step of some 0.4% of the range at each layer.
_SHARE_OF_A_QUANTISED_RANGE = 0.03
_QUANTISING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")
_JITTERED_RUNS = 8


class Verdict(enum.Enum):
    """Each value is the key of such an entry in a target file."""

    RIGHT = "accept"
    FALLBACK = "fallback"
    WRONG = "wrong"
    REFUSED = "refuse"

    @property
    def phrase(self) -> str:
        return VERDICTS.get(self.value, "is right")


@dataclass(frozen=True)
class Judgement:
    verdict_on_the_rest: Verdict
    """But for the outputs that differ."""
    message: str = ""
    differences: Mapping[str, Difference] = field(default_factory=dict)
    precision: DType = FLOAT32

    @property
    def problem(self) -> str | None:
        return next((each.problem for each in self.differences.values() if each.problem), None)

    @property
    def verdict(self) -> Verdict:
        return Verdict.WRONG if self.problem else self.verdict_on_the_rest

    @property
    def evidence(self) -> str:
        return self.problem or self.message

    @property
    def is_usable(self) -> bool:
        return self.verdict in (Verdict.RIGHT, Verdict.FALLBACK)


@dataclass(frozen=True)
class Judge:
    runner: Runner
    tolerance: Tolerance = field(default_factory=Tolerance)

    def __call__(self, model: Model, feeds: Feeds, expected: Outputs, original: Model | None = None) -> Judgement:
        """`expected` comes from `original`, or else from the model itself."""
        taken = {info.name for info in model.proto.graph.input}
        answer = self.runner.run(model, {name: x for name, x in feeds.items() if name in taken})
        if answer.outputs is None:
            return Judgement(Verdict.REFUSED, answer.message)
        verdict = Verdict.RIGHT if answer.is_on_target else Verdict.FALLBACK
        differences = self._differences(original or model, feeds, expected, answer)
        return Judgement(verdict, answer.message, differences, answer.precision)

    def _differences(self, model: Model, feeds: Feeds, expected: Outputs, answer: Answer) -> dict[str, Difference]:
        differences, noises, quantised = {}, {}, _quantised_values(model)
        for name, value in expected.items():
            if name not in (answer.outputs or ()) or not isinstance(value, np.ndarray):
                differences[name] = Difference.total("it is missing")
                continue
            assert answer.outputs is not None
            pair = [_in_range(x, answer.precision) for x in (value, _as_declared(answer.outputs[name], value))]
            tolerance = self._tolerance(name, pair[0], answer.precision, is_quantised=name in quantised)
            differences[name] = compare(pair[0], pair[1], tolerance)
            if differences[name].problem and self.tolerance.rtol is None and self.tolerance.atol is None:
                noises[name] = Noise(pair[0], pair[1], tolerance, is_probe=True)
        if noises and (original := Runtimes(model).node_by_node):
            # What the precision cannot decide is no fault, such as which of two near values is the larger.
            rounded = {name: _rounded(x, answer.precision) for name, x in feeds.items()}
            with suppress(EvaluationError):
                for outputs in map(Jitter(original, set(), answer.precision).run, [feeds] * _JITTERED_RUNS + [rounded]):
                    for name, noise in noises.items():
                        noise.add(_in_range(outputs[name], answer.precision))
                differences |= {name: noise.difference() for name, noise in noises.items()}
        return differences

    def _tolerance(self, name: str, expected: Array, precision: DType, *, is_quantised: bool) -> Tolerance:
        tolerance = self.tolerance.of(name)
        if tolerance.rtol is not None or tolerance.atol is not None:
            return tolerance
        if expected.dtype not in types.FLOATS:
            return replace(tolerance, atol=1) if is_quantised and expected.dtype.kind in "iu" else tolerance
        precision = coarsest([precision, tolerance.precision, expected.dtype]) or precision
        atol = _SHARE_OF_A_QUANTISED_RANGE * float(np.abs(expected).max(initial=0)) if is_quantised else None
        return Tolerance(_RTOLS[precision], atol, precision=precision)


def _quantised_values(model: Model) -> set[str]:
    found: set[str] = set()
    for node in nodes_in(model.proto):
        if node.op_type in _QUANTISING or not found.isdisjoint(node.input):
            found.update(node.output)
    return found


def _as_declared(actual: Array, expected: Array) -> Array:
    """Toolchains hand back other types, and add or drop axes of size 1."""
    if actual.squeeze().shape == expected.squeeze().shape or actual.size == expected.size == 0:
        actual = actual.reshape(expected.shape)
    if "O" in (actual.dtype.kind, expected.dtype.kind) or actual.dtype.kind in "SU":
        return actual
    with np.errstate(all="ignore"):
        converted = actual.astype(expected.dtype)
    is_lossless = expected.dtype in (*types.FLOATS, types.BOOL) or np.array_equal(converted, actual)
    return converted if is_lossless else actual


def _rounded(array: Array, precision: DType) -> Array:
    return _in_range(array, precision).astype(precision).astype(array.dtype) if array.dtype == FLOAT32 else array


def _in_range(array: Array, precision: DType) -> Array:
    """Beyond its largest number a toolchain may saturate or overflow, as the lowest float32 of a mask does."""
    if precision == FLOAT32 or array.dtype not in types.FLOATS:
        return array
    largest = float(limits_of(precision).max)
    return np.asarray(array.clip(-largest, largest), array.dtype)
