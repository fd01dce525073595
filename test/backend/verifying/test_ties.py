"""Verification lets a quantiser round a tie either way, and nothing else."""

import numpy as np
import pytest

from support import parse

ROUNDINGS = {
    "Round": "q = Round(a)",
    "QuantizeLinear": "q = QuantizeLinear(a, one)",
    "DynamicQuantizeLinear": "q, scale, zero = DynamicQuantizeLinear(a)",
}
# Only the first is a tie. The range makes the dynamic scale 1.
INPUT = np.array([2.5, 7.45, 9.1, 255], np.float32)


def model(rounding, nudge=(0, 0, 0, 0), last="Mul"):
    constants = f"float one = {{1}}, float[4] nudge = {{{', '.join(f'{each:.7f}' for each in nudge)}}}"
    body = f"a = Add(x, nudge) {rounding} wide = Cast<to = 1>(q) y = {last}(wide, x)"
    return parse(f"g (float[4] x) => (float[4] y) <{constants}> {{ {body} }}")


@pytest.mark.parametrize("rounding", ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_tie_may_round_either_way(verify, rounding):
    status, printed, _ = verify(model(rounding), model(rounding, (1e-6, 0, 0, 0)), x=INPUT)
    assert status == 0
    assert "with 1 of its roundings settled the other way" in printed


@pytest.mark.parametrize("rounding", ROUNDINGS.values(), ids=ROUNDINGS)
@pytest.mark.parametrize(
    "fault",
    [
        {"nudge": (1e-6, 0.1, 0, 0)},
        {"nudge": (1.1, 0, 0, 0)},
        {"nudge": (-1.1, 0, 0, 0)},
        {"nudge": (1e-6, 0, 0, 0), "last": "Add"},
    ],
    ids=["not a tie", "two steps", "the wrong way", "after the tie"],
)
def test_a_tie_hides_no_fault(verify, rounding, fault):
    status, _, messages = verify(model(rounding), model(rounding, **fault), x=INPUT)
    assert status == 1
    assert "results differ" in messages


def test_another_way_of_rounding_is_a_difference(verify):
    half_up = "half = Constant<value_float = 0.5>() up = Add(a, half) q = Floor(up)"
    status, _, messages = verify(model(ROUNDINGS["Round"]), model(half_up), x=INPUT)
    assert status == 1
    assert "results differ" in messages
