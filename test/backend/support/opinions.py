"""What a sample should compute, and whether a rewritten model agrees."""

import contextlib
from dataclasses import replace

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from support import run_onnxruntime, run_reference


def run_anywhere(model, feeds):
    """On onnxruntime, unless it lacks a kernel or a type."""
    types = {x.dtype for x in feeds.values()}
    if all(dtype.isbuiltin == 1 for dtype in types):
        with contextlib.suppress(ort_errors.NotImplemented, RuntimeError):
            outputs = run_onnxruntime(model, feeds)
            if not any(node.op_type in ("Cast", "BitCast") and node.attribute[-1].i > 15 for node in model.graph.node):
                return outputs
    return [np.asarray(output) for output in run_reference(model, feeds)]


def opinions(sample):
    """What the original computes. No runtime is right everywhere, so a rule has to agree with one of them."""
    if sample.expected is not None:
        return [sample.expected]
    wide = [x.astype("f8") if x is not None and x.dtype == "f4" else x for x in sample.inputs]
    if sample.formula:
        with np.errstate(all="ignore"):
            results = sample.formula(*wide)
        return [[np.asarray(x) for x in (results if isinstance(results, list | tuple) else [results])]]
    found = []
    for run, version in (run_reference, replace(sample, inputs=wide)), (run_onnxruntime, sample):
        with contextlib.suppress(Exception):
            found.append([np.asarray(x) for x in run(version.model(), version.feeds())])
    return found


def disagreement(actual, expected, sample):
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return f"shapes {[x.shape for x in actual]} are not {[x.shape for x in expected]}"
    for got, wanted in zip(actual, expected, strict=True):
        if got.dtype != wanted.dtype and (sample.expected is not None or wanted.dtype != "f8"):
            return f"{got.dtype} is not {wanted.dtype}"
        if got.dtype.kind in "biuO" and got.dtype.isbuiltin == 1:
            close = got == wanted
        else:
            rtol = max(sample.rtol, {"bfloat16": 2**-6, "float16": 1e-3}.get(got.dtype.name, 0))
            with np.errstate(over="ignore"):
                got, wanted = got.astype("f8"), wanted.astype(got.dtype).astype("f8")
            # Sums of large terms cancel, in the original too.
            slack = 1e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if sample.label == "extreme" else 0
            close = np.isclose(got, wanted, rtol=rtol, atol=sample.atol + slack, equal_nan=True)
            close |= np.isnan(wanted) & (sample.label == "empty")  # the standard leaves the mean of nothing undefined
        if not np.all(close):
            return f"{np.asarray(got)[~close][:4]} is not {np.asarray(wanted)[~close][:4]}"
    return None


def as_exported(sample):
    """Exporters write axes, sizes and scales as constants."""
    small = [i for i, x in enumerate(sample.inputs) if i and x is not None and x.ndim < 2 and x.size <= 16]
    is_setting = {i: sample.inputs[i].dtype.kind in "bi" or sample.inputs[i].ndim == 0 for i in small}
    chosen = [i for i in small if is_setting[i] or sample.kind in ("Resize", "Upsample")]
    return replace(sample, constants=tuple({*sample.constants, *chosen}))
