"""Running the original as another right implementation might: with other roundings, and other undefined results.

A value halfway between two steps of a quantiser may round either way, and that one step spreads to every output. So a
quantised model is judged with the original taking the other model's steps, each of which is checked by itself.
"""

import functools
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.verification.blame import Evaluate, values_of
from onnx_prism.verification.comparison import (
    EXACT,
    Difference,
    Tolerance,
    coarsest,
    compare,
    distances,
    limits_of,
    tensors_in,
    widened,
)
from onnx_prism.verification.counterparts import Counterparts
from onnx_prism.verification.oracles.evaluators import EvaluationError, Feeds, NodeByNode, Outputs
from onnx_prism.verification.oracles.interpreter import Interpreter
from onnx_prism.verification.oracles.single_node import Compute, SingleNode, Values, is_array_of
from onnx_prism.verification.roles import SIZE_OPERANDS
from prism_passes.dialect import types
from prism_passes.dialect.operators import RANDOM, ROOMY_OPSET
from prism_passes.dialect.types import FLOATS, Array, DType, TensorType
from prism_passes.errors import Error
from prism_passes.targets.files import load_target
from prism_passes.targets.target import Accept, TargetFile
from prism_passes.transforms.decompose import Decompose

# Relative. For halves it is one step. The others leave room for long sums and for approximated functions.
_SIZES = {types.FLOAT64: 2.0**-44, types.FLOAT32: 2.0**-19, types.FLOAT16: 2.0**-10, types.BFLOAT16: 2.0**-7}
_SELECTING = frozenset({
    *("Abs", "ArgMax", "ArgMin", "Ceil", "Clip", "Compress", "ConstantOfShape", "DepthToSpace", "Equal", "EyeLike"),
    *("Floor", "GatherElements", "GatherND", "GlobalMaxPool", "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "IsNaN"),
    *("Less", "LessOrEqual", "Max", "MaxPool", "MaxUnpool", "Min", "Neg", "NonZero", "OneHot", "Pad", "Range", "Relu"),
    *("ReduceMax", "ReduceMin", "ReverseSequence", "Round", "Shape", "Shrink", "Sign", "Size", "SpaceToDepth", "TopK"),
    *("ThresholdedRelu", "Trilu", "Unique", "BitCast", *EXACT, *RANDOM),
})  # fmt: skip
_ARITHMETIC = frozenset({
    *("Add", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "CumSum", "DequantizeLinear", "Div"),
    *("Einsum", "Exp", "Gemm", "GlobalAveragePool", "LeakyRelu", "MatMul", "Mean", "Mod", "Mul", "PRelu", "Pow"),
    *("Reciprocal", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Softmax"),
    *("ScatterElements", "ScatterND", "Sqrt", "Sub", "Sum", "com.microsoft.MatMulBnb4", "com.microsoft.MatMulNBits"),
})  # fmt: skip
"""These keep the digits of small results. Functions such as Sigmoid are only right to the digits of 1."""
_SUMMING = ("CumProd", "CumSum", "Einsum", "Gemm", "MatMul", "Pow")
_LARGEST_EXACT_SUM = 2.0**53
_WORST_CONDITION = 2.0**12
_LARGEST_SETTING = 64
"""Elements of an operand that a rule may need to know."""


class Jitter:
    def __init__(self, original: NodeByNode, steady: Set[str], precision: DType | None) -> None:
        """The nodes that compute the values in `steady` are left alone. No float is finer than `precision`."""
        self._original, self._steady, self._precision = original, steady, precision
        self._random = np.random.default_rng(0)

    def run(self, feeds: Feeds) -> Outputs:
        constants = _constants_of(self._original.model)

        def compute(node: SingleNode) -> Values:
            if not self._steady.isdisjoint(node.proto.output):
                return self._original.compute(node)
            return self._compute(node, constants, expands=True)

        return self._original.run_with(compute, feeds)

    def _compute(self, node: SingleNode, constants: Set[str], *, expands: bool) -> Values:
        kind, compute, first = str(node.operator), self._original.compute, next(iter(node.operands), None)
        if kind in ("Cast", "CastLike"):
            return [self._cast_otherwise(first, *compute(node))]
        if kind == "com.microsoft.Inverse":
            return [self._inverted_otherwise(node)]
        if kind in _SELECTING:
            return compute(node)
        if (kind in _SUMMING or kind.startswith("Reduce")) and node.operands[0].dtype.kind in "iu":
            return [self._summed_otherwise(node)]
        # Weights are the same numbers everywhere. Where only scales are floats, they stand for the inner roundings.
        fixed = {1} if kind == "Pow" else set(SIZE_OPERANDS.get(kind, ()))
        if is_array_of(FLOATS, first):
            fixed |= {index for index, name in enumerate(node.proto.input) if name in constants}
        varied = [x for index, x in enumerate(node.operands) if index not in fixed and is_array_of(FLOATS, x)]
        is_finite = all(np.isfinite(x).all() for x in varied)
        moved = [x if index in fixed else self._jittered(x) for index, x in enumerate(node.operands)]
        results = compute(node.on(moved))
        if expands and kind not in _ARITHMETIC:
            results = self._with_inner_noise(node, results)
        return [self._jittered(y, near_one=kind not in _ARITHMETIC, overflowed=is_finite) for y in results]

    def _with_inner_noise(self, node: SingleNode, results: Values) -> Values:
        """Add what jitter does to the node's decomposition. Only the change counts: a wrong rule excuses nothing."""
        settings = {name: x for name, x in node.feeds.items() if _is_setting(x)}
        if any(isinstance(x, list) for x in node.operands) or not (parts := _decomposed(_as_model(node, settings))):
            return results
        constants = _constants_of(parts)
        with suppress(EvaluationError):
            computes: list[Compute] = [self._original.compute, lambda x: self._compute(x, constants, expands=False)]
            plain, moved = (node.placed(Interpreter(parts, each).run(node.feeds)) for each in computes)
            return list(map(_moved_likewise, results, plain, moved))
        return results

    def _jittered(self, value: Any, *, near_one: bool = False, overflowed: bool = False) -> Any:
        """An infinity that overflow made becomes the largest number, to show what depends on it."""
        if not is_array_of(FLOATS, value):
            return value
        dtype = coarsest([value.dtype, self._precision]) or value.dtype
        size, limits = _SIZES[dtype], limits_of(dtype)
        wide = value.astype(types.widened(value.dtype))
        noise = np.asarray(2 * self._random.random(value.shape, np.float32) - 1, wide.dtype)
        moved = wide * (1 + noise * size)
        if near_one:
            moved += noise * min(size, _SIZES[types.FLOAT32]) / 8
        if overflowed:
            moved += noise * (abs(wide) < limits.smallest_normal) * (wide != 0) * float(limits.smallest_normal)
            moved = moved.clip(float(limits.min), float(limits.max))
        return np.asarray(moved).astype(value.dtype)

    def _arbitrary(self, result: Array, where: Array) -> Array:
        limits = limits_of(result.dtype)
        values = np.asarray(self._random.uniform(limits.min, limits.max / 2, result.shape)).astype(result.dtype)
        return np.where(where, values, result).astype(result.dtype)

    def _cast_otherwise(self, x: Any, y: Array) -> Any:
        """The standard leaves a float undefined that its integer type cannot hold. Runtimes skip casts to halves."""
        if is_array_of(FLOATS, x) and "int" in y.dtype.name:
            limits, wide = limits_of(y.dtype), x.astype(float)
            return self._arbitrary(y, ~((limits.min - 1 < wide) & (wide < limits.max + 1)))
        return self._jittered(y, overflowed=True) if y.dtype in types.HALVES and x.dtype != y.dtype else y

    def _inverted_otherwise(self, node: SingleNode) -> Array:
        """Of a matrix that is singular, or nearly so, no element of the result counts."""
        (y,) = self._original.compute(node.on([x := self._jittered(node.operands[0])]))
        first, second = (abs(each.astype(float)).max((-2, -1), keepdims=True, initial=0) for each in (x, y))
        return np.asarray(np.where(first * second < _WORST_CONDITION, self._jittered(y), np.nan), y.dtype)

    def _summed_otherwise(self, node: SingleNode) -> Array:
        """Runtimes differ where a sum or a power of integers overflows, and some compute those in float64."""
        kind, (result,) = node.operator.kind, self._original.compute(node)
        count = 1 if kind.startswith(("Reduce", "Cum")) else None
        data = [np.asarray(abs(x.astype(float))) for x in node.operands[:count]]
        (bound,) = self._original.compute(node.on([*data, *node.operands[len(data) :]]))
        bound = bound**2 if kind == "ReduceL2" else bound * data[0].size ** (kind == "ReduceMean")
        return self._arbitrary(result, ~(bound < min(np.iinfo(result.dtype).max, _LARGEST_EXACT_SUM)))


def _constants_of(model: Model) -> set[str]:
    graph = model.proto.graph
    return {x.name for x in graph.initializer} | {node.output[0] for node in graph.node if node.op_type == "Constant"}


def _moved_likewise(result: Any, plain: Any, moved: Any) -> Any:
    if not is_array_of(FLOATS, result) or not result.shape == plain.shape == moved.shape:
        return result
    change = np.nan_to_num(moved.astype(float) - plain.astype(float), nan=0, posinf=0, neginf=0)
    return np.asarray(result.astype(float) + change).astype(result.dtype)


def _is_setting(value: Any) -> bool:
    return is_array_of((types.INT64, types.BOOL), value) and value.ndim < 2 and value.size <= _LARGEST_SETTING


def _as_model(node: SingleNode, settings: Feeds) -> bytes:
    proto, operator = node.nameless(), node.operator
    variables = {name: x for name, x in node.feeds.items() if name not in settings}
    inputs = [helper.make_value_info(name, TensorType.of_array(x).to_proto()) for name, x in variables.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
    weights = [numpy_helper.from_array(x, name) for name, x in settings.items()]
    imports = [helper.make_opsetid(*each) for each in {"": ROOMY_OPSET, operator.domain: operator.opset}.items()]
    graph = helper.make_graph([proto], "node", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=imports).SerializeToString()


@functools.cache
def _elementary() -> TargetFile:
    """Sigmoid stays, since runtimes compute its tail less well than its formula does."""
    core = load_target("core")
    return replace(core, accepted={**core.accepted, "Sigmoid": [Accept()]})


@functools.lru_cache(maxsize=256)
def _decomposed(serialized: bytes) -> Model | None:
    with suppress(Error):
        source = Source.open(ModelProto.FromString(serialized))
        outcome = Decompose(_elementary()).run(program := source.program())
        return source.export(program) if outcome.findings else None
    return None


_MARGINS: Mapping[object, float] = dict.fromkeys(types.HALVES, 1.5)
_MARGIN, _MARGIN_OF_A_PROBE = 3, 8
_WIDEST_RTOL: Mapping[object, float] = {**dict.fromkeys(types.HALVES, 5e-2), types.FLOAT32: 1e-3, types.FLOAT64: 1e-6}
_SHARE_OF_TIES = 0.01
_UNSTABLE = 0.1
"""An element that moves by this share of itself has no value to speak of."""


@dataclass
class _Tensor:
    expected: Array
    actual: Array
    tolerance: Tolerance

    def __post_init__(self) -> None:
        self.errors, self.allowed = distances(self.expected, self.actual), self.tolerance.allowed(self.expected)
        self.spread = np.zeros(self.expected.shape)
        self.was_met = np.zeros(self.expected.shape, bool)
        """Whether jitter has given the candidate's very value, as at a tie."""

    def add(self, jittered: Array) -> None:
        self.spread = np.maximum(self.spread, distances(self.expected, jittered))
        self.was_met |= distances(jittered, self.actual) <= self.allowed

    def explained(self) -> Array:
        margin = _MARGINS.get(self.tolerance.type_for(self.expected.dtype), _MARGIN)
        return np.asarray(self.was_met | (self.errors <= self.allowed + margin * self.spread))

    def excused(self, *, is_probe: bool) -> Array:
        if self.expected.dtype.kind in "OSU":
            return self.was_met
        if is_probe:
            magnitudes = abs(widened(self.expected))
            is_unstable = self.spread > np.maximum(_UNSTABLE * magnitudes, self.allowed)
            is_near = self.errors <= self.allowed + _MARGIN_OF_A_PROBE * self.spread
            return np.asarray(self.was_met | is_near | is_unstable | ~np.isfinite(magnitudes))
        # Ordinary inputs must show that the models agree, so noise that drowns the results is no excuse.
        widest = _WIDEST_RTOL.get(self.tolerance.type_for(self.expected.dtype), 0)
        limit = np.maximum(replace(self.tolerance, rtol=widest).allowed(self.expected), widest / 1000)
        is_small = self.explained() & (self.errors <= limit)
        ties = self.was_met & ~is_small & (self.errors > self.allowed)
        return np.asarray(is_small | (ties & (np.count_nonzero(ties) <= _SHARE_OF_TIES * ties.size)))


class Noise:
    """Of one output that differs."""

    def __init__(self, expected: Any, actual: Any, tolerance: Tolerance, *, is_probe: bool) -> None:
        self._pair, self._tolerance, self._is_probe = (expected, actual), tolerance, is_probe
        before, after = tensors_in(expected), tensors_in(actual)
        self._shapes = _shapes(expected)
        self._tensors = {
            place: _Tensor(x, after[place], tolerance)
            for place, x in before.items()
            if place in after and (x.dtype, x.shape) == (after[place].dtype, after[place].shape)
        }
        self._changes_shape = False

    def add(self, jittered: Any) -> None:
        if _shapes(jittered) != self._shapes:
            self._changes_shape = True
            return
        tensors = tensors_in(jittered)
        for place, tensor in self._tensors.items():
            tensor.add(tensors[place])

    def difference(self) -> Difference:
        """What is left of it."""
        if self._changes_shape and self._is_probe:
            return Difference()
        with np.errstate(all="ignore"):
            excused = {place: tensor.excused(is_probe=self._is_probe) for place, tensor in self._tensors.items()}
        return compare(*self._pair, self._tolerance, excused)

    def as_large_as_the_difference(self) -> float | None:
        """How far the original's result moves, if that explains it all."""
        tensors = self._tensors.values()
        if len(tensors) == len(self._shapes) and all(tensor.explained().all() for tensor in tensors):
            return max(float(tensor.spread.max(initial=0)) for tensor in tensors)
        return None


def _shapes(value: Any) -> dict[object, tuple[int, ...]]:
    return {place: tensor.shape for place, tensor in tensors_in(value).items()}


@dataclass(frozen=True)
class _Rounding:
    """The names of a node's values."""

    exact: str
    scale: str | None
    rounded: str

    @property
    def operands(self) -> list[str]:
        return [self.exact, self.scale] if self.scale else [self.exact]

    @property
    def own(self) -> str:
        return f"{self.rounded}/as the original rounds it"


@dataclass(frozen=True)
class Settled:
    outputs: Outputs
    """The original's."""
    ties: int


def settle_ties(pair: Counterparts, feeds: Feeds, tolerance: Tolerance, runtimes: Sequence[Evaluate]) -> Settled | None:
    """None unless the two models round some value differently, and only where it is a tie."""
    roundings = [each for each in map(_rounding, pair.before.nodes) if each and each.rounded in pair.names]
    if not roundings:
        return None
    shared = [name for each in roundings for name in (*each.operands, each.rounded) if name in pair.names]
    probed = values_of(pair.after.model, [pair.names[name] for name in shared], feeds, runtimes[1])
    theirs = {name: probed[pair.names[name]] for name in shared}
    steps = {each.rounded: theirs[each.rounded] for each in roundings}
    wanted = [name for each in roundings for name in (*each.operands, each.own)]
    ours = values_of(_taking(pair.before.model, roundings, steps), wanted, {**feeds, **steps}, runtimes[0])
    if not all(_parts_only_at_ties(each, ours, theirs, tolerance) for each in roundings):
        return None
    ties = sum(np.count_nonzero(ours[each.own] != steps[each.rounded]) for each in roundings)
    outputs = {info.name: ours[info.name] for info in pair.before.model.proto.graph.output}
    return Settled(outputs, int(ties)) if ties else None


def _rounding(node: NodeProto) -> _Rounding | None:
    match node.op_type, node.input, node.output:
        case "Round", [exact], [rounded]:
            return _Rounding(exact, None, rounded)
        case "QuantizeLinear", [exact, scale, *_], [rounded]:
            return _Rounding(exact, scale, rounded)
        case "DynamicQuantizeLinear", [exact], [rounded, scale, _]:
            return _Rounding(exact, scale, rounded)
    return None


def _taking(model: Model, roundings: Sequence[_Rounding], steps: Feeds) -> Model:
    """The model with each rounded value as an input."""
    cut, own_names = model.copy(), {each.rounded: each.own for each in roundings}
    for node in cut.proto.graph.node:
        node.output[:] = [own_names.get(name, name) for name in node.output]
    for name, array in steps.items():
        cut.proto.graph.input.add(name=name, type=TensorType.of_array(array).to_proto())
    return cut


def _parts_only_at_ties(rounding: _Rounding, ours: Outputs, theirs: Outputs, tolerance: Tolerance) -> bool:
    own, given = ours[rounding.own], theirs[rounding.rounded]
    if np.array_equal(own, given):
        return True
    exact, scale = np.asarray(ours[rounding.exact]), np.ravel(ours[rounding.scale] if rounding.scale else 1)
    # From the very same operands, another result is another way of rounding.
    has_moved = any(not np.array_equal(ours[name], theirs[name]) for name in rounding.operands if name in theirs)
    if not has_moved or own.shape != given.shape or scale.size != 1:
        return False
    in_steps = exact.astype(np.float64) / float(scale[0])
    is_tie = abs(in_steps % 1 - 0.5) <= tolerance.of(rounding.exact).allowed(exact) / abs(float(scale[0]))
    other_way = own + np.where(np.rint(exact / scale[0].astype(exact.dtype)) < in_steps, 1.0, -1.0)
    return bool(((given == own) | (is_tie & (given == other_way))).all())
