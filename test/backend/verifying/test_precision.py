"""Verification judges an output by the precision of the arithmetic behind it."""

import pytest

from support import parse

IN_HALF = "h = Cast<to = 10>(x) t = Tanh(h) a = Cast<to = 1>(t)"
BODIES = {
    "computed in half": IN_HALF,
    "in a branch": f"""yes = Constant<value = bool {{1}}>()
        a = If<then_branch = p () => (float[N,8] b) {{ {IN_HALF.replace("a =", "b =")} }},
               else_branch = q () => (float[N,8] c) {{ c = Neg(x) }}>(yes)""",
    "stored in half": "w = Constant<value = float16[1] {15360}>() s = Transpose(w) v = Cast<to = 1>(s) a = Mul(x, v)",
    "half elsewhere": f"{IN_HALF.replace('a =', 'other =')} a = Tanh(x)",
}


@pytest.mark.parametrize(
    ("body", "factor", "status"),
    [
        ("computed in half", 1.001, 0),
        ("computed in half", 1.03, 1),
        ("in a branch", 1.001, 0),
        ("stored in half", 1.001, 1),
        ("half elsewhere", 1.001, 1),
    ],
)
def test_a_float32_output(verify, body, factor, status):
    def scaled_by(k):
        return parse(f"g (float[N,8] x) => (float[N,8] y) <float k = {{{k}}}> {{ {BODIES[body]} y = Mul(a, k) }}")

    result, _, messages = verify(scaled_by(1), scaled_by(factor))
    assert (result, "results differ" in messages) == (status, bool(status))


@pytest.mark.parametrize(
    ("offset", "options", "status"), [(0.004, (), 0), (0.03, (), 1), (0.004, ("--rtol", "2e-3"), 1)]
)
def test_float16_may_differ_as_far_as_its_roundings_do(verify, offset, options, status):
    """Adding 8 in float16 errs by up to 0.004, which onnxruntime avoids by computing in float32."""
    head = f"g (float[N,64] x) => (float[N,64] y) <float16 k = {{18432}}, float offset = {{{offset}}}>"
    chain = "s = Sigmoid(x) h = Cast<to = 10>(s) t = Tanh(h) up = Add(t, k) down = Sub(up, k) a = Cast<to = 1>(down)"
    before = parse(f"{head} {{ {chain} y = Neg(a) }}")
    after = parse(f"{head} {{ s = Sigmoid(x) t = Tanh(s) a = Add(t, offset) y = Neg(a) }}")
    result, printed, _ = verify(before, after, *options)
    assert (result, "own rounding noise" in printed) == (status, not status)
