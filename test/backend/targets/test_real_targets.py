"""The targets that say they were run, against the programs they describe."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import onnx_prism
from onnx_prism.io.model_files import Source
from prism_passes.targets.files import load_target
from prism_passes.transforms.decompose import Decompose
from support import assert_same_outputs, operators_in, parse
from support.runtimes import RuntimeFailure, needs, run_on
from support.target_cases import all_cases, trap_cases
from support.target_faults import HAS_AVX512, KNOWN_FAULTS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TARGETS = [pytest.param(name, marks=needs(name)) for name in ("onnxruntime", "openvino", "onnx-mlir")]
SHARDS = 8
RACE = "is computed wrongly: with several threads it loses updates to a repeated index"
ONLY_WITH_AVX512 = "is computed wrongly: with AVX-512 it is true when either side is NaN"
ONLY_WITH_AVX2 = "is computed wrongly: with AVX2 a query that sees no key gets the mean of the values"
NOT_SHOWN_HERE = {RACE, ONLY_WITH_AVX2 if HAS_AVX512 else ONLY_WITH_AVX512}


def decomposed(case, target):
    """None if it is refused."""
    source = Source.open(case.model)
    with contextlib.suppress(onnx_prism.Error):
        Decompose(target).run(program := source.program())
        return source.export(program).proto
    return None


def fault_of(name, model, case):
    try:
        (outputs,) = run_on(name, model, case.feeds)
        assert_same_outputs(outputs, case.expected, rtol=case.rtol, atol=case.atol)
    except (RuntimeFailure, AssertionError) as error:
        return error
    return None


def check_right_or_refused(name, cases):
    """A known fault must still be one. Few cases may be refused, so that leaving an operator out is no way to pass."""
    target, surprises, refused = load_target(name), {}, 0
    for key, case in cases:
        if (model := decomposed(case, target)) is None:
            refused += 1
            continue
        fault = fault_of(name, model, case)
        cause = next((cause for pattern, cause in KNOWN_FAULTS[name].items() if re.fullmatch(pattern, key)), None)
        if bool(fault) != bool(cause):
            surprises[key] = " ".join(str(fault).split())[:300] if fault else f"is right now, despite: {cause}"
    assert not surprises, "\n".join(f"{key}: {what}" for key, what in surprises.items())
    assert refused < 0.2 * len(cases)


def test_traps_are_right_or_refused_on_onnxruntime():
    check_right_or_refused("onnxruntime", list(trap_cases()))


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("name", TARGETS)
def test_every_case_is_right_or_refused(name, shard):
    check_right_or_refused(name, list(all_cases().items())[shard::SHARDS])


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_every_listed_fault_is_real(name):
    """Without the entry, some case comes out wrong; for a `[[refuse]]`, it may fail instead."""
    target = load_target(name)

    def is_shown(veto):
        kinds = {kind for kind, vetoes in target.vetoes.items() if any(other is veto for other in vetoes)}
        rest = {kind: [other for other in vetoes if other is not veto] for kind, vetoes in target.vetoes.items()}
        trusting = replace(target, vetoes=rest)
        shown_by = AssertionError if veto.objection.startswith("is computed wrongly") else Exception
        for case in all_cases().values():
            model = decomposed(case, trusting) if case.kind in kinds else None
            if model and model != decomposed(case, target) and isinstance(fault_of(name, model, case), shown_by):
                return True
        return False

    vetoes = {id(veto): (kind, veto) for kind, vetoes in target.vetoes.items() for veto in vetoes}.values()
    testable = [(kind, veto) for kind, veto in vetoes if veto.objection not in NOT_SHOWN_HERE]
    assert not [f"{kind} {veto.objection}" for kind, veto in testable if not is_shown(veto)]


def test_repeated_indices_add_up_on_several_threads_of_onnxruntime():
    model = parse("""g (float[2, 4] x, int64[n, 1] i, float[n, 4] u) => (float[2, 4] y) {
        y = ScatterND <reduction = "add"> (x, i, u)
    }""")
    model = onnx_prism.decompose(model, target="onnxruntime")
    assert "ScatterND" not in operators_in(model)
    options, count = onnxruntime.SessionOptions(), 500_000
    options.intra_op_num_threads = 4
    feeds = {"x": np.zeros((2, 4), "f4"), "i": np.zeros((count, 1), "i8"), "u": np.ones((count, 4), "f4")}
    (y,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    np.testing.assert_array_equal(y, [[count] * 4, [0] * 4])
