"""Faults that ordinary inputs hide are found, and the inputs that find them raise no false alarm."""

import pytest

import onnx_prism
from samples import samples_of
from support import parse


def model(inputs, body, constants=""):
    return parse(f"g ({inputs}) => (y) {f'<{constants}>' if constants else ''} {{ {body} }}")


def through(narrow, wide=1):
    return f"n = Cast<to = {narrow}>(x)  y = Cast<to = {wide}>(n)"


SAME, AS_FLOAT = "y = Identity(x)", "y = Cast<to = 1>(x)"
HIDDEN = {
    "uint8 by int8": ("uint8[1,3,4,4] x", AS_FLOAT, through(3), ""),
    "int8 by uint8": ("int8[2] x", AS_FLOAT, through(2), ""),
    "int64 by int32": ("int64[3] x", SAME, through(6, 7), ""),
    "int32 by float32": ("int32 x", SAME, through(1, 6), ""),
    "uint64 by int64": ("uint64[3] x", AS_FLOAT, through(7), ""),
    "sign of a remainder": ("int32[3] x, int32[3] d", "y = Mod(x, d)", "y = Mod<fmod = 1>(x, d)", ""),
    "a special token": (
        "int64[N] x",
        "t = Gather(table, x) e = Equal(x, k) y = Where(e, zero, t)",
        "y = Gather(table, x)",
        f"int64 k = {{703}}, float zero = {{0}}, float[1000] table = {{{', '.join(['1'] * 1000)}}}",
    ),
    "negative index": (
        "float[9] t, int64[2] x",
        "y = Gather(t, x)",
        "p = Max(x, zero) y = Gather(t, p)",
        "int64 zero = {0}",
    ),
    "far bound": ("float[3] x", "y = Min(x, c)", SAME, "float c = {1e25}"),
    "bound of the candidate": ("float[3] x", SAME, "y = Max(x, c)", "float c = {-3e12}"),
    "at the threshold": ("float x", "y = Greater(x, c)", "y = GreaterOrEqual(x, c)", "float c = {37.3}"),
    "at a scaled threshold": (
        "float[2] x",
        "a = Mul(x, k) b = Sub(a, k) y = Less(b, c)",
        "a = Mul(x, k) b = Sub(a, k) y = LessOrEqual(b, c)",
        "float k = {4}, float c = {1000}",
    ),
    "an attribute's threshold": ("float[2] x", "y = ThresholdedRelu<alpha = 3e-5>(x)", "y = Relu(x)", ""),
    "overflow": ("float[4] x", "y = Softplus(x)", "e = Exp(x) s = Add(e, one) y = Log(s)", "float one = {1}"),
    "overflow of float16": (
        "float[4] x",
        "y = Sign(x)",
        "h = Cast<to = 10>(x) s = Cast<to = 1>(h) a = Abs(s) y = Div(s, a)",
        "",
    ),
    "epsilon": (
        "float[2,64] x, float[64] s",
        "y = LayerNormalization<epsilon = 1e-12>(x, s)",
        "y = LayerNormalization<epsilon = 1e-9>(x, s)",
        "",
    ),
    "rounding of halves": ("float[2] x", "y = Round(x)", "a = Add(x, half) y = Floor(a)", "float half = {0.5}"),
    "equal maxima": ("float[2,3] x", "y = ArgMax(x)", "y = ArgMax<select_last_index = 1>(x)", ""),
    "guard against NaN": ("float[3] x", "n = IsNaN(x) y = Where(n, zero, x)", SAME, "float zero = {0}"),
    "a size of 1": ("float[N,M] x", "y = Squeeze(x)", SAME, ""),
    "default": ("float[3] x, float s", "y = Mul(x, s)", SAME, "float s = {1}"),
    "integer default": ("int64[3] x, int64 s", "y = Add(x, s)", SAME, "int64 s = {0}"),
    "boolean default": ("float[3] x, bool s", "n = Neg(x) y = Where(s, x, n)", SAME, "bool s = {1}"),
}


@pytest.mark.parametrize(("inputs", "before", "after", "constants"), HIDDEN.values(), ids=HIDDEN)
def test_a_hidden_fault_is_found(verdict, inputs, before, after, constants):
    original = model(inputs, before, constants)
    assert verdict(original, model(inputs, after, constants)) == "differ"
    assert verdict(original, onnx_prism.decompose(original, target="core")) == "agree"


ALIKE = {
    "a product multiplied out": ("s = Add(x, z) y = Mul(x, s)", "a = Mul(x, x) b = Mul(x, z) y = Add(a, b)"),
    "a phase": ("a = Div(x, three) y = Sin(a)", "r = Reciprocal(three) a = Mul(x, r) y = Sin(a)"),
    "a step": ("a = Div(x, three) y = Floor(a)", "r = Reciprocal(three) a = Mul(x, r) y = Floor(a)"),
    "a tail": ("y = Sigmoid(x)", "n = Neg(x) e = Exp(n) s = Add(e, one) y = Reciprocal(s)"),
    "an original that overflows": ("e = Exp(x) s = ReduceSum(e) y = Div(e, s)", "y = Softmax(x)"),
    "an undefined cast": ("y = Cast<to = 3>(x)", "c = Clip(x, low, high) y = Cast<to = 3>(c)"),
}


@pytest.mark.parametrize("bodies", ALIKE.values(), ids=ALIKE)
def test_rounding_raises_no_alarm(verdict, bodies):
    constants = "float one = {1}, float three = {3}, float low = {-128}, float high = {127}"
    assert verdict(*(model("float[40] x, float[40] z", body, constants) for body in bodies)) == "agree"


@pytest.mark.parametrize("options", [{"ops": ["Inverse"]}, {"target": "core"}], ids=str)
def test_singular_matrices_raise_no_alarm(options):
    original = samples_of("Inverse")[0].model()
    assert onnx_prism.verify(original, onnx_prism.decompose(original, **options))


def test_a_difference_names_its_inputs(verify):
    said = verify(model("uint8[9] x", AS_FLOAT), model("uint8[9] x", through(3))).said
    assert "note: this shows with integers of up to 8 bits for 'x'" in said


def test_another_default_differs_and_so_does_a_lost_input(verdict):
    before = model("float[3] x, float s", "y = Mul(x, s)", "float s = {1}")
    assert verdict(before, model("float[3] x, float s", "y = Mul(x, s)", "float s = {2}")) == "differ"
    assert verdict(before, model("float[3] x", SAME)) == "differ"
    assert verdict(model("float[3] x, float unused", SAME), model("float[3] x", SAME)) == "differ"


def test_inputs_that_decide_sizes_stay_small(verdict):
    grown = model("int64[2] n, float e", "m = Exp(e) k = Cast<to = 7>(m) s = Add(n, k) y = ConstantOfShape(s)")
    assert verdict(grown, grown) == "agree"


def test_each_draw_is_its_own(verdict):
    def noise(last):
        return model("float[4] x", f"a = RandomNormalLike(x) {last}")

    two = noise("b = RandomNormalLike(x) y = Sub(a, b)")
    assert (
        verdict(two, noise("y = Sub(a, a)")) == verdict(two, noise("b = RandomNormalLike(x) y = Sub(a, a)")) == "differ"
    )
    assert verdict(two, noise("b = RandomNormalLike(x) n = Neg(b) y = Add(a, n)")) == "agree"
    assert verdict(two, model("float[4] x", "b = RandomNormalLike(x) a = RandomNormalLike(x) y = Sub(a, b)")) == "agree"


def test_each_call_of_a_function_draws_anew(verdict):
    def called(body):
        function = '<domain: "local", opset_import: ["" : 18]> noise (p) => (q) { q = RandomUniformLike(p) }'
        return parse(f"g (float[4] x) => (y) {{ a = local.noise(x) b = local.noise(x) {body} }} {function}")

    assert verdict(called("y = Sub(a, b)"), called("y = Sub(a, a)")) == "differ"
    assert verdict(called("y = Sub(a, b)"), called("y = Sub(a, b)")) == "agree"
