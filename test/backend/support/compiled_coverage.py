"""Which of ONNX's node tests pass through `onnx_prism.backend`.

Most of a small compilation is IREE starting, so tests of one opset share a model, side by side. If such a model fails,
it is halved until the test at fault is alone.
"""

import warnings
from collections import defaultdict

from onnx import ModelProto, compose

import onnx_prism
from onnx_prism import backend
from support import assert_same_outputs, data_of, lowered_text
from support.node_tests import expected_of, rtol_of

TESTS_IN_A_MODEL = 32


def side_by_side(cases):
    model = ModelProto(
        ir_version=max(case.model.ir_version for case in cases), opset_import=cases[0].model.opset_import
    )
    for number, case in enumerate(cases):
        model.graph.MergeFrom(compose.add_prefix_graph(case.model.graph, f"{number}/"))
    return model


def assert_right(cases):
    with warnings.catch_warnings(action="ignore"):
        prepared = backend.prepare(side_by_side(cases) if cases[1:] else cases[0].model)
    outputs = iter(prepared.run([array for case in cases for array in data_of(case)[0].values()]))
    for case in cases:
        expected = expected_of(case)
        assert_same_outputs([next(outputs) for _ in expected], expected, rtol=rtol_of(case), atol=case.atol)


def _together(cases):
    try:
        assert_right(cases)
    except Exception as error:
        if half := len(cases) // 2:
            yield from _together(cases[:half])
            yield from _together(cases[half:])
        else:
            is_refused = isinstance(error, onnx_prism.Error) and "cannot be compiled" in str(error)
            yield cases[0].name, "refused" if is_refused else "wrong", " ".join(str(error).split())
    else:
        yield from ((case.name, "right", "") for case in cases)


def verdicts(cases):
    """For each test: its name, whether it is right, refused or wrong, and the reason for the last two."""
    groups = defaultdict(list)
    for case in cases:
        try:
            lowered_text(case.model)
        except onnx_prism.Error:
            yield from _together([case])
        else:
            groups[str(case.model.opset_import)].append(case)
    for group in groups.values():
        for start in range(0, len(group), TESTS_IN_A_MODEL):
            yield from _together(group[start : start + TESTS_IN_A_MODEL])
