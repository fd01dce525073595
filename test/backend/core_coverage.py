"""How many of ONNX's node tests reach a target. `python test/backend/core_coverage.py [TARGET]` prints the count."""

import functools
import sys
import warnings
from collections import Counter

import numpy as np
from onnx import TensorProto

import onnx_prism
from support import assert_same_outputs, data_of, onnx_cases, operators_in, run_onnxruntime, run_reference

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
NOT_MATHS = {"ImageDecoder"}


def is_maths(case):
    """Whether it is deterministic, and works on numeric tensors alone."""
    graph, kinds = case.model.graph, operators_in(case.model)
    elements = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    if elements & {TensorProto.UNDEFINED, TensorProto.STRING} or kinds & (RANDOM | NOT_MATHS):
        return False
    drops_at_random = "training_dropout" in case.name and "zero_ratio" not in case.name
    return not drops_at_random and not any(
        "Sequence" in kind or "Optional" in kind for kind in kinds - {"ReverseSequence"}
    )


@functools.cache
def maths_cases():
    return {name: case for name, case in onnx_cases().items() if is_maths(case)}


def decomposed(case, target="core"):
    with warnings.catch_warnings(action="ignore"):
        return onnx_prism.decompose(case.model, target=target)


def assert_expected_outputs(model, case):
    """On onnxruntime or else on onnx's evaluator: each lacks types or digits that some of the tests need."""
    feeds, expected = data_of(case)
    rtol = 2**-6 if expected[0].dtype.name == "bfloat16" else case.rtol  # as ONNX's own runner allows
    try:
        assert_same_outputs(run_onnxruntime(model, feeds), expected, rtol=rtol, atol=case.atol)
    except Exception:
        assert_same_outputs(list(map(np.asarray, run_reference(model, feeds))), expected, rtol=rtol, atol=case.atol)


def verdict(case, target="core"):
    """Whether it is right, refused or wrong, and the reason for the last two."""
    try:
        model = decomposed(case, target)
    except onnx_prism.Error as error:
        return "refused", str(error)
    try:
        assert_expected_outputs(model, case)
    except Exception as error:
        return "wrong", str(error)
    return "right", ""


def main(target="core"):
    counts = Counter()
    for name, case in maths_cases().items():
        outcome, reason = verdict(case, target)
        counts[outcome] += 1
        if outcome != "right":
            print(f"{name}: {outcome}: {' '.join(reason.split())}")
    total = counts.total()
    print(f"{counts['right']} of {total} right ({counts['right'] / total:.1%}),", end=" ")
    print(f"{counts['refused']} refused, {counts['wrong']} wrong")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
