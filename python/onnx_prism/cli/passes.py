"""The passes of `onnx-prism-opt`. Each is made from its options, which checks them before any file is read."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from prism_passes.dialect.program import Program
from prism_passes.training.activity import add_log_prob
from prism_passes.training.rewrites import noting_changes
from prism_passes.transforms import canonicalize, cosmetics
from prism_passes.transforms.decompose import decompose
from prism_passes.transforms.onnx_mlir_extras import infer_shapes_past_extras
from prism_passes.transforms.propagation import fold_constants, propagate
from prism_passes.transforms.recompose import recompose
from prism_passes.transforms.request import Request
from prism_passes.transforms.standardize import standardize

Run = Callable[[Program], object]


def _in_order(*steps: Run) -> Run:
    def run(program: Program) -> None:
        for step in steps:
            step(program)

    return run


def _standardize(program: Program) -> None:
    program.warnings += [replace(obstacle, severity="warning") for obstacle in standardize(program)]


def _decompose(also_ops: Sequence[str], enable_conv_to_matmul: bool = False, **options: Any) -> Run:
    """onnx-mlir's own options each name a further operator to remove."""
    further = [*also_ops, "Conv"] if enable_conv_to_matmul else [*also_ops]
    if options.get("target") == "stablehlo":
        further.append("Softmax")
        del options["target"]
    request = replace(Request.of(**options), further_ops=Request.of(ops=further).ops or frozenset())
    return _in_order(_standardize, functools.partial(decompose, request=request))


def _recompose(ops: str | None = None, explain: bool = False) -> Run:
    return lambda program: recompose(program, None if ops is None else ops.split(","), explain=explain)


def _fold(program: Program) -> None:
    _standardize(program)
    fold_constants(propagate(program))


def _hybrid(also_ops: Sequence[str], **switches: bool) -> Run:
    stages: dict[str, Run] = {
        "shape_inference": _PLAIN["shape-inference"],
        "decomposition": _decompose(also_ops),
        "recomposition": _recompose(),
        "constant_propagation": _fold,
        "canonicalization": canonicalize.canonicalize,
    }
    return _in_order(*(stage for name, stage in stages.items() if switches.get(name, True)))


_PLAIN: dict[str, Run] = {
    "add-log-prob": _in_order(infer_shapes_past_extras, add_log_prob),
    "shape-inference": functools.partial(infer_shapes_past_extras, strict=True),
    "canonicalize": canonicalize.canonicalize,
    "cse": _in_order(canonicalize.eliminate_common_subexpressions, canonicalize.remove_dead_code),
    "constprop-onnx": _fold,
    "set-onnx-node-name": cosmetics.name_nodes,
    "standard-func-return": cosmetics.use_standard_returns,
}


def make_pass(name: str, options: dict[str, Any], also_ops: Sequence[str]) -> Run:
    bare = _bare_pass(name, options, also_ops)

    def run(program: Program) -> None:
        is_model = any(function.body.source is not None for function in program.functions)  # rather than mere text
        with noting_changes(program) if is_model else nullcontext():
            bare(program)

    return run


def _bare_pass(name: str, options: dict[str, Any], also_ops: Sequence[str]) -> Run:
    match name:
        case "decompose-onnx":
            return _decompose(also_ops, **options)
        case "onnx-hybrid-transform":
            return _hybrid(also_ops, **options)
        case "recompose-onnx":
            return _recompose(**options)
    return _PLAIN[name]
