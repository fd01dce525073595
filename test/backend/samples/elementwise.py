"""Elementwise operators, on the values where formulas break, and in the types that ONNX's node tests leave out."""

import numpy as np

from samples import Sample, ints, normal, sampler

SPECIAL = np.array([0, -0.0, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan], "f4")


@sampler("Not")
def flags(kind, random):
    yield Sample(kind, [normal(random, 2, 3) > 0])


@sampler("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Max", "Min", "Sub")
def special_pairs(kind, random):
    yield Sample(kind, [SPECIAL[:, None], SPECIAL])
    yield Sample(kind, [SPECIAL, np.array(1, "f4")])
    limits = np.array([-(2**31), -1, 0, 2**31 - 1], "i4")
    yield Sample(kind, [limits[:, None], limits])


FORMULAS = {
    **{kind: getattr(np, kind.lower()) for kind in ("Abs", "Ceil", "Cosh", "Floor", "Log", "Round", "Sign", "Sinh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "IsInf": np.isinf,
    "IsNaN": np.isnan,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x: np.logaddexp(0, x),
}


@sampler(*FORMULAS)
def every_magnitude(kind, random):
    """With no absolute tolerance to speak of, so that cancellation near zero shows."""
    for dtype, exponent, rtol in ("f4", 30, 2e-6), ("f8", 300, 1e-12):
        magnitudes = [*np.logspace(-exponent, exponent, 61), *np.linspace(0, 4, 33), 0.9999, 1.0001, 15, 80]
        x = np.concatenate([SPECIAL, magnitudes, np.negative(magnitudes)]).astype(dtype)
        yield Sample(kind, [x], formula=FORMULAS[kind], rtol=rtol, atol=10.0 ** -(exponent + 7))


@sampler("Pow")
def common_exponents(kind, random):
    x = np.array([0, 1, -1, 0.3, -2.5, 7, np.inf, np.nan], "f4")
    for exponent in 0, 0.5, -0.5, -1, 1.5, 2, -3, 6, 0.3:
        yield Sample(kind, [x, np.array(exponent, "f4")], formula=np.power)


@sampler("MatMul")
def integers_beyond_float32(kind, random):
    for a, b in ((2, 3), (3, 4)), ((3,), (2, 3, 4)), ((2, 1, 2, 3), (3,)), ((2, 1, 2, 3), (4, 3, 2)):
        yield Sample(kind, [random.integers(-9999, 9999, shape, "i4") for shape in (a, b)])


@sampler("Range")
def constant_bounds(kind, random):
    for bounds in ints(10, -3, -4), ints(3, 3, 1), np.array([0.5, 2, 0.25], "f4"):
        for constants in (), (0, 1, 2):
            yield Sample(kind, list(map(np.asarray, bounds)), constants=constants)


@sampler("Adam", "Adagrad", "Momentum")
def after_some_steps(kind, random):
    """The node tests take only the first step."""
    attributes = {"norm_coefficient": 0.1} | {
        "Adam": {"norm_coefficient_post": 0.01},
        "Adagrad": {"decay_factor": 0.5},
        "Momentum": {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"},
    }[kind]
    tensors = [np.abs(normal(random, 3)) for _ in range(4 if kind == "Adam" else 3)]
    inputs = [np.array(0.1, "f4"), np.array(3), *tensors]
    yield Sample(kind, inputs, attributes, opset=1, domain="ai.onnx.preview.training", outputs=len(tensors) - 1)


@sampler("Cast")
def between_plain_types(kind, random):
    for x, to in (SPECIAL, 1), (SPECIAL, 9), (ints(0, -3, 2**40), 9), (np.array([True, False]), 7):
        yield Sample(kind, [x], {"to": to})
