"""Small models with known results, to try on a real target: ONNX's node tests, and variations that they lack."""

import contextlib
import copy
import functools
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import BFLOAT16, data_of, declare, model_of, onnx_cases, run_reference
from support.node_tests import is_random, rtol_of
from support.target_traps import traps

OTHER_TYPES = ("float16", BFLOAT16, "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
CHANGED_MEANING = ("DFT", "GridSample", "GroupNormalization", "HammingWindow", "RoiAlign")
NORMALIZATIONS = (
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "MeanVarianceNormalization"),
    *("LogSoftmax", "Softmax"),
)
SATURATING = (
    *("Asinh", "Atan", "Celu", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LogSoftmax", "Mish"),
    *("ReduceLogSumExp", "Selu", "Sigmoid", "Softmax", "Softplus", "Softsign", "Swish", "Tanh"),
)


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float = 1e-3
    atol: float = 1e-6

    @property
    def kind(self):
        return next((node.op_type for node in reversed(self.model.graph.node) if node.op_type != "Cast"), "Cast")


@functools.cache
def node_tests():
    """Those that are deterministic, on tensors of real numbers."""
    cases = {}
    for name, test in onnx_cases().items():
        graph = test.model.graph
        if not all(info.type.HasField("tensor_type") for info in (*graph.input, *graph.output)):
            continue
        feeds, expected = data_of(test)
        if (
            not is_random(test)
            and "training_dropout" not in name
            and not any(x.dtype.kind in "OSUc" for x in (*feeds.values(), *expected))
        ):
            # The expected values come from numpy in the same type, and carry its rounding.
            atol = 2e-3 if expected[0].dtype == np.float16 else 1e-5
            if graph.node[0].op_type in ("DFT", "STFT"):  # a zero is what is left of sums as large as the largest bin
                atol = 1e-6 * float(np.abs(expected[0]).max())
            case = within_range(Case(test.model, feeds, expected, rtol_of(test), max(test.atol, atol)))
            cases[name.removeprefix("test_")] = in_numpy_types(case)
    return cases


def within_range(case):
    """The standard leaves a float undefined that its integer type cannot hold, yet these tests cast some."""
    (name, x), y = next(iter(case.feeds.items()), (None, None)), case.expected[0]
    if case.kind not in ("Cast", "CastLike") or x.dtype.kind != "f" or "int" not in y.dtype.name:
        return case
    limits = ml_dtypes.iinfo(y.dtype)
    fits = (limits.min <= x) & (x <= limits.max)
    return replace(case, feeds=case.feeds | {name: x * fits}, expected=[(y.astype("i8") * fits).astype(y.dtype)])


def in_numpy_types(case):
    """The runtimes' Python interfaces lack the other types, so those become weights, or pass through float32."""
    if all(x.dtype.isbuiltin == 1 for x in (*case.feeds.values(), *case.expected)):
        return case
    weights = [name for name, x in case.feeds.items() if x.dtype.isbuiltin != 1 and x.dtype != BFLOAT16]
    case = redeclared(case, case.feeds, case.expected, constants=weights)
    graph, feeds, expected = case.model.graph, dict(case.feeds), list(case.expected)
    for name in [name for name, x in feeds.items() if x.dtype == BFLOAT16]:
        feeds[f"{name}_float32"] = feeds.pop(name).astype("f4")
        graph.node.insert(0, helper.make_node("Cast", [f"{name}_float32"], [name], to=onnx.TensorProto.BFLOAT16))
    for index, info in enumerate(graph.output):
        if expected[index].dtype.isbuiltin != 1:
            graph.node.append(
                helper.make_node("Cast", [info.name], [f"{info.name}_float32"], to=onnx.TensorProto.FLOAT)
            )
            info.name, expected[index] = f"{info.name}_float32", expected[index].astype("f4")
    return redeclared(case, feeds, expected)


def redeclared(case, feeds, expected, *, constants=(), dynamic=False):
    model = copy.deepcopy(case.model)
    graph, outputs = model.graph, [info.name for info in model.graph.output]
    graph.initializer.extend(numpy_helper.from_array(feeds[name], name) for name in constants)
    feeds = {name: array for name, array in feeds.items() if name not in constants}
    for field, arrays in (graph.input, feeds.items()), (graph.output, zip(outputs, expected, strict=True)):
        del field[:]
        for name, x in arrays:
            is_list_of_sizes = field is graph.input and x.ndim == 1 and x.dtype == np.int64 and x.size < 4
            field.append(declare(name, x.dtype, [None] * x.ndim if dynamic and not is_list_of_sizes else x.shape))
    return replace(case, model=model, feeds=feeds, expected=expected)


def with_constants(case):
    """As exporters write it: axes, shapes and weights are initializers."""
    constants = list(case.feeds)[1:]
    return redeclared(case, case.feeds, case.expected, constants=constants) if constants else None


def with_dynamic_shapes(case):
    first, *others = case.feeds or [None]
    if first is None or not case.feeds[first].ndim:
        return None
    constants = [name for name in others if case.feeds[name].ndim < max(2, case.feeds[first].ndim)]
    return redeclared(case, case.feeds, case.expected, constants=constants, dynamic=True)


def at_opset(case, opset):
    """The same node in another opset, if it is valid there and still means the same."""
    case = with_constants(case) or redeclared(case, case.feeds, case.expected)
    (imported, *others), kind = case.model.opset_import, case.kind
    if others or imported.domain or imported.version == opset or len(case.model.graph.node) > 1:
        return None
    if opset > imported.version and onnx.defs.get_schema(kind).since_version > imported.version:
        return None
    if kind in CHANGED_MEANING and opset < imported.version:
        return None
    imported.version = opset
    # The checker does not read the values of attributes, and older scatters lack this reduction.
    scatters_a_mean = "Scatter" in kind and any(each.s == b"mean" for each in case.model.graph.node[0].attribute)
    if scatters_a_mean or not is_valid(case.model):
        return None
    if kind not in ("Hardmax", "LogSoftmax", "Softmax") or opset >= 13:
        return case
    # Before opset 13 these work on everything from the axis on, as one row.
    ((name, x),), node = case.feeds.items(), case.model.graph.node[0]
    if x.ndim < 2 or not x.size:
        return None
    rows = x.reshape(int(np.prod(x.shape[: node.attribute[0].i if node.attribute else 1])), -1)
    (y,) = run_reference(helper.make_node(kind, [name], ["y"], axis=1), {name: rows.astype("f8")})
    return replace(case, expected=[y.reshape(x.shape).astype(x.dtype)])


def with_type(case, dtype):
    """The float32 inputs in another type. The reference evaluator gives the results, in float64 for a float."""
    dtype = np.dtype(dtype)

    def converted(x):
        if dtype.kind in "iu":
            return np.where(x < 0, -1 if dtype.kind == "i" else 1, 1).astype(dtype) * (abs(x) % 3 + 1).astype(dtype)
        return x > x.mean() if dtype.kind == "b" else x.astype(dtype)

    feeds = {name: converted(x) if x.dtype == np.float32 else x for name, x in case.feeds.items()}
    like = [y.astype(dtype) if y.dtype == np.float32 else y for y in case.expected]
    if not is_valid(redeclared(case, feeds, like).model):
        return None
    found = recomputed(case, feeds, like)
    if found and dtype in (np.float16, BFLOAT16):
        tolerance = 4 * float(ml_dtypes.finfo(dtype).eps)
        return in_numpy_types(replace(found, rtol=tolerance, atol=tolerance * scale_of(found)))
    return found


def with_values(case, change):
    (name, x), *_ = case.feeds.items()
    found = recomputed(case, case.feeds | {name: change(x).astype(x.dtype)}, case.expected)
    return found and replace(found, atol=1e-3)


def with_offset(case):
    """A normalisation does not see an offset, so the results come from without it: the evaluator would cancel too."""
    case = with_values(case, lambda x: np.arange(x.size).reshape(x.shape) % 7)
    (name, x), *_ = case.feeds.items()
    expected = case.expected[:1] + [mean + 3000 for mean in case.expected[1:2]] + case.expected[2:]
    return replace(case, feeds=case.feeds | {name: x + 3000}, expected=expected)


def recomputed(case, feeds, like):
    wide = {name: x if x.dtype.kind in "biu" else x.astype("f8") for name, x in feeds.items()}
    with contextlib.suppress(Exception):  # the evaluator lacks many integer forms
        results = run_reference(case.model, wide)
        expected = [np.asarray(y).astype(model.dtype) for y, model in zip(results, like, strict=True)]
        constants = [name for name in list(feeds)[1:] if case.feeds[name].dtype != np.float32 or feeds[name].ndim < 2]
        return redeclared(case, feeds, expected, constants=constants)
    return None


def scale_of(case):
    return float(np.abs(np.nan_to_num(case.expected[0].astype("f8"), posinf=0, neginf=0)).max(initial=1))


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def trap_cases():
    for name, (node, feeds, constants, opset, oracle) in traps().items():
        inputs = [declare(key, x.dtype, x.shape) for key, x in feeds.items()]
        model = model_of([node], inputs, map(helper.make_empty_tensor_value_info, node.output), opset, constants)
        is_half = feeds["x0"].dtype == np.float16
        with np.errstate(all="ignore"):
            results = oracle(model, {key: x.astype("f8") if is_half else x for key, x in feeds.items()})
        expected = [np.asarray(y, np.float16 if is_half else None) for y in results]
        case = Case(model, feeds, expected, *((2e-3, 1e-6) if is_half else (1e-4, 1e-5)))
        yield f"trap_{name}", redeclared(case, feeds, expected)
        yield f"trap_{name}-dynamic", redeclared(case, feeds, expected, dynamic=True)


@functools.cache
def all_cases():
    cases, samples = dict(trap_cases()), {}
    for name, case in node_tests().items():
        cases |= {name: case, f"{name}-constants": with_constants(case), f"{name}-dynamic": with_dynamic_shapes(case)}
        cases[f"{name}-opset11"] = at_opset(case, 11)
        first = next(iter(case.feeds.values()), np.empty(0))
        floats = [x for x in case.feeds.values() if x.dtype == np.float32]
        is_plain = floats and first.size > 2 and all(np.isfinite(x).all() for x in floats)
        if is_plain and len(case.model.graph.node) == 1 and case.kind not in ("Cast", "CastLike", "BitCast"):
            samples.setdefault(case.kind, (name, case))
    with np.errstate(all="ignore"):
        for kind, (name, case) in samples.items():
            cases |= {f"{name}-{dtype}": with_type(case, dtype) for dtype in OTHER_TYPES}
            cases |= {f"{name}-opset{opset}": at_opset(case, opset) for opset in (7, 13, 18, 28)}
            if kind in SATURATING:
                cases[f"{name}-large"] = with_values(case, lambda x: np.linspace(-150, 150, x.size).reshape(x.shape))
            if kind in NORMALIZATIONS:
                cases[f"{name}-offset"] = with_offset(case)
    return {name: case for name, case in cases.items() if case}
