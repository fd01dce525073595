"""`grad`: what it differentiates by, what it refuses, and the cases in which gradients go quietly wrong."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_prism
from onnx_prism.rules import gradient, op
from support import (
    FORMS,
    assert_close,
    loss_model,
    operators_in,
    parse,
    run_named,
    run_onnxruntime,
)
from support.loss_formula import expected_gradient, expected_loss

AFFINE = """g (float[n, 2] x) => (float y)
<float[2] w = {2, 3}, float[2] b = {0, 0}, float[2] c = {0, 0}, float s = {5}> {
    product = Mul(x, w)  first = Add(product, b)  second = Sub(first, c)  scaled = Mul(second, s)
    y = ReduceSum<keepdims = 0>(scaled)
}"""


def gradient_names(model):
    return [info.name.removesuffix("_grad") for info in model.graph.output[1:]]


def test_default_is_the_weights_and_equal_ones_stay_apart():
    original = parse(AFFINE)
    before = original.SerializeToString()
    model = onnx_prism.grad(original)
    assert original.SerializeToString() == before
    assert model.graph.initializer == original.graph.initializer
    results = run_named(model, x=np.array([[1, 2], [3, 4]], "f4"))
    assert {name: x.tolist() for name, x in results.items() if name != "y"} == {
        "w_grad": [20, 30],
        "b_grad": [10, 10],
        "c_grad": [-10, -10],
    }


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"wrt": "x"}, ["x"]),
        ({"wrt": ["[bc]", "s"]}, ["b", "c", "s"]),
        ({"frozen": "[bc]"}, ["w"]),
        ({"wrt": "*", "frozen": ["w", "s"]}, ["x", "b", "c"]),
        ({"wrt": "product"}, ["product"]),
    ],
)
def test_choosing(options, names):
    assert gradient_names(onnx_prism.grad(parse(AFFINE), **options)) == names


def test_input_shapes_unroll_a_recurrence(prism):
    model = parse("""g (float[t, 1, 1] x) => (float y) <float[1, 1, 1] w = {0.5}, float[1, 1, 1] r = {2}> {
        all = RNN<hidden_size = 1>(x, w, r)  y = ReduceSum<keepdims = 0>(all)
    }""")
    onnx.save(model, "m.onnx")
    assert prism("grad", "m.onnx", "-o", "g.onnx", "--input-shape", "x=2x1x1")[0] == 0
    assert onnx.load("g.onnx") == onnx_prism.grad(model, input_shapes={"x": [2, 1, 1]})
    first = np.tanh(0.5)
    by_r = (1 - np.tanh(0.5 + 2 * first) ** 2) * first
    assert_close(
        run_named(onnx.load("g.onnx"), x=np.ones((2, 1, 1), "f4"))["r_grad"], np.full((1, 1, 1), by_r, "f4"), rtol=1e-5
    )


def test_invented_names_of_an_outputs_sizes_do_not_reach_the_seed():
    model = parse("g (float[n, m] x) => (float[made_up, made_up] y) { y = Neg(x) }")
    feeds = {"x": np.ones((2, 3), "f4"), "y_grad": np.ones((2, 3), "f4")}
    assert (onnx_prism.compile(onnx_prism.grad(model, wrt="x")).run(feeds)[1] == -1).all()


def test_a_stale_declaration_in_a_branch_is_not_trusted():
    model = parse(
        """g (float[n, 3] x) => (float y) <float[3] w = {1, 2, 3}> {
        no = Constant<value = bool {0}>()  never = Identity(no)  scaled = Mul(x, w)
        picked = If<then_branch = t () => (float[m] a) { a = ReduceMax<keepdims = 0, axes = [0]>(scaled) },
                    else_branch = e () => (float[m] b) { b = Identity(scaled) }>(never)
        shifted = Add(picked, w)  y = ReduceSum<keepdims = 0>(shifted)
    }""",
        opset=16,
    )
    assert run_named(onnx_prism.grad(model), x=np.ones((2, 3), "f4"))["w_grad"].tolist() == [4, 4, 4]


def test_gradient_of_an_input_keeps_its_dimensions():
    model = onnx_prism.grad(parse(AFFINE), wrt="x")
    assert model.graph.output[1].type == model.graph.input[0].type


def test_a_tensor_gets_a_seed():
    model = onnx_prism.grad(parse("g (float[n] x) => (float[n] y) { y = Mul(x, x) }"), wrt="x")
    assert model.graph.input[1].type == model.graph.output[0].type
    assert run_named(model, x=np.array([1, 2], "f4"), y_grad=np.array([10, 1], "f4"))["x_grad"].tolist() == [20, 4]


def test_what_no_gradient_reaches_gets_zeros_only_if_it_is_named():
    model = parse(
        "g (float[n] x, float[n] z) => (float y) { r = Floor(z)  p = Mul(x, r)  y = ReduceSum<keepdims = 0>(p) }"
    )
    assert gradient_names(onnx_prism.grad(model, wrt="*")) == ["x"]
    with pytest.warns(UserWarning, match="no gradient of 'y' reaches 'z'"):
        named = onnx_prism.grad(model, wrt="z")
    assert run_named(named, x=np.ones(2, "f4"), z=np.ones(2, "f4"))["z_grad"].tolist() == [0, 0]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("kind", ["Add", "Mul", "MatMul"])
def test_broadcasting_known_only_at_run_time(kind, opset):
    text = f"g (float[n, m, 2, 2] a, float[p, q, 2, 2] b) => (float[?, ?, 2, 2] y) {{ y = {kind}(a, b) }}"
    model = onnx_prism.grad(parse(text, opset), wrt="*")
    assert model.opset_import[0].version == opset
    random = np.random.default_rng(0)
    for first, second in ((3, 1), (1, 4)), ((3, 4), (3, 4)), ((1, 1), (3, 4)), ((1, 1), (1, 1)):
        a, b = (random.normal(size=(*sizes, 2, 2)).astype("f4") for sizes in (first, second))
        dy = random.normal(size=(a + b).shape).astype("f4")
        results = run_named(model, a=a, b=b, y_grad=dy)
        whole = {"Add": (dy, dy), "Mul": (dy * b, dy * a), "MatMul": (dy @ b.mT, a.mT @ dy)}[kind]
        for name, x, full in zip("ab", (a, b), whole, strict=True):
            axes = tuple(axis for axis in (0, 1) if x.shape[axis] == 1)
            assert_close(results[f"{name}_grad"], full.sum(axes, keepdims=True), rtol=1e-5, atol=1e-6)
    constants = {node.output[0] for node in model.graph.node if node.op_type == "Constant"}
    assert all(set(node.input[1:]) <= constants for node in model.graph.node if node.op_type == "ReduceSum")


def test_a_small_weight_is_not_folded_away():
    text = """g (float[2] x) => (float y) <float[2] w = {1, 2}> {
        twice = Add(w, w)  z = com.microsoft.BiasGelu(x, twice)  y = ReduceSum<keepdims = 0>(z)
    }"""
    result = run_named(onnx_prism.grad(parse(text)), x=np.array([-2, 20], "f4"))
    assert_close(result["w_grad"], [1, 2], rtol=1e-6)


def test_through_a_local_function():
    text = """g (float[n] x) => (float y) { s = local.Square(x)  y = ReduceSum<keepdims = 0>(s) }
    <domain: "local", opset_import: ["": 18]> Square (a) => (b) { b = Mul(a, a) }"""
    assert run_named(onnx_prism.grad(parse(text), wrt="x"), x=np.array([1, 2], "f4"))["x_grad"].tolist() == [2, 4]


def test_through_a_sequence():
    text = """g (float[2, n] x) => (float[n] y) <int64 zero = {0}, int64 one = {1}> {
        rows = SplitToSequence<keepdims = 0>(x)  a = SequenceAt(rows, zero)  b = SequenceAt(rows, one)  y = Mul(a, b)
    }"""
    feeds = {"x": np.array([[2], [3]], "f4"), "y_grad": np.ones(1, "f4")}
    assert run_named(onnx_prism.grad(parse(text), wrt="x"), **feeds)["x_grad"].tolist() == [[3], [2]]


def test_an_old_opset_is_raised_only_if_it_must_be():
    text = "g (float[n] x, int64[m] i) => (float y) { p = GatherElements(x, i)  y = ReduceSum<keepdims = 0>(p) }"
    with pytest.warns(UserWarning, match="needs opset 18"):
        model = onnx_prism.grad(parse(text, 13), wrt="x")
    assert run_named(model, x=np.zeros(3, "f4"), i=np.array([2, 2, 0]))["x_grad"].tolist() == [1, 0, 2]


def test_a_marked_identity_stops_the_gradient():
    model = parse("g (float x) => (float y) { kept = Identity(x)  y = Mul(x, kept) }")
    helper.set_metadata_props(model.graph.node[0], {"onnx_prism.stop_gradient": "1"})
    assert run_named(onnx_prism.grad(model, wrt="x"), x=np.array(3, "f4"))["x_grad"] == 3


def test_a_fully_masked_row_of_attention_has_a_zero_gradient():
    text = """g (float[2, 2] x, float[2, 2] mask) => (float[2, 2] y) <float zero = {0}> {
        s = Add(x, mask)  p = Softmax(s)  nan = IsNaN(p)  y = Where(nan, zero, p)
    }"""
    feeds = {
        "x": np.zeros((2, 2), "f4"),
        "mask": np.array([[0, 0], [-np.inf] * 2], "f4"),
        "y_grad": np.eye(2, dtype="f4"),
    }
    assert run_named(onnx_prism.grad(parse(text), wrt="x"), **feeds)["x_grad"].tolist() == [[0.25, -0.25], [0, 0]]


def test_dropout_uses_the_mask_of_the_forward_pass():
    text = "g (float[n] x) => (float[n] y) <float ratio = {0.75}, bool on = {1}> { y = Dropout(x, ratio, on) }"
    results = run_named(onnx_prism.grad(parse(text), wrt="x"), x=np.ones(200, "f4"), y_grad=np.ones(200, "f4"))
    assert set(results["y"].tolist()) == {0, 4}
    np.testing.assert_array_equal(results["x_grad"], results["y"])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("form", [None, *FORMS])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_ignored_rows_get_exact_zeros_whatever_they_hold(reduction, form, dtype):
    model = loss_model(["n", 3], dtype, weighted=True, reduction=reduction, ignore_index=-100)
    model = onnx_prism.grad(onnx_prism.decompose(model, loss_form=form) if form else model, wrt="x")
    x, w = np.array([[1, -np.inf, 2], [np.nan, 0, 0], [np.inf, 1, -np.inf]], dtype), np.array([1, 2, 3], dtype)
    seed = {"loss_grad": np.array([1, np.nan, 1], dtype)} if reduction == "none" else {}
    for t in np.array([2, -100, -100]), np.full(3, -100):
        dy = seed.get("loss_grad", 1)
        expected = expected_gradient(
            dy, expected_loss(x, t, ignore_index=-100)[1], t, w, reduction=reduction, ignore_index=-100
        )
        assert_close(run_named(model, x=x, t=t, w=w, **seed)["x_grad"], expected, rtol=2e-3 if dtype == "f2" else 1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_onnxruntimes_loss_gradient_follows_the_standard(form):
    text = """g (float dy, float[n, 2] p, int64[n] t) => (float[n, 2] dx) {{
        dx = com.microsoft.SoftmaxCrossEntropyLossGrad{}(dy, p, t)
    }}"""
    feeds = {"dy": np.array(1, "f4"), "p": np.full((2, 2), np.nan, "f4"), "t": np.array([-1, -1])}
    ignoring, plain = (onnx_prism.decompose(parse(text.format(a)), loss_form=form) for a in ("<ignore_index = -1>", ""))
    assert run_onnxruntime(ignoring, feeds)[0].tolist() == [[0, 0], [0, 0]]
    assert np.isnan(run_onnxruntime(plain, feeds | {"p": np.zeros((2, 2), "f4")})[0]).all()  # -1 is no class
    assert ("OneHot" in operators_in(plain)) == (form == "onehot")


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        ("y = local.Mystery(x)", "local.Mystery"),
        (
            "y = If(c) <then_branch = a () => (float[2] r) { r = local.Mystery(x) },"
            "else_branch = b () => (float[2] r) { r = Exp(x) }>",
            "local.Mystery",
        ),
    ],
)
def test_an_operator_without_a_gradient_is_named(nodes, named):
    model = parse(f"g (float[2] x, bool c) => (float[2] y) <float s = {{0.1}}> {{ {nodes} }}")
    with pytest.raises(onnx_prism.Error, match=f"{named}.*cannot be differentiated"):
        onnx_prism.grad(model, wrt="x")


def test_an_operator_off_the_path_needs_no_gradient():
    text = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}, float[2] z> { z = local.Mystery(x)  y = Mul(z, w) }"
    assert gradient_names(onnx_prism.grad(parse(text))) == ["w"]


@pytest.mark.usefixtures("own_rules")
def test_the_checker_catches_a_wrong_rule():
    model, feeds = (
        parse("g (float[n] x) => (float[n] y) { y = Sin(x) }"),
        {"x": np.random.default_rng(0).normal(size=40)},
    )
    assert onnx_prism.check_grad(model, feeds)["x"] < 1e-7

    @gradient("Sin")
    def slightly_wrong(dy, y, x):
        return dy * op.Cos(x) * 1.001

    with pytest.raises(onnx_prism.Error, match="gradient of 'y' by 'x' is off"):
        onnx_prism.check_grad(model, feeds)


def test_the_command_lists_the_parameters(prism):
    onnx.save(parse(AFFINE), "m.onnx")
    status, printed, _ = prism("grad", "m.onnx", "-o", "g.onnx", "--wrt", "w,x,b", "--frozen", "b")
    assert status == 0
    assert printed.split() == gradient_names(onnx.load("g.onnx")) == ["w", "x"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--wrt nothing*", 2, "matches no float input or initializer"),
        ("--frozen ww", 2, "did you mean 'w'"),
        ("--of yy", 2, "no value 'yy'; did you mean 'y'"),
        ("--frozen *", 1, "reaches no float weight"),
        ("--loss crosentropy", 2, "did you mean 'cross-entropy'"),
        ("--loss cross-entropy", 1, "'y' is a scalar"),
        ("--loss mse --loss-option reduction=avg", 2, "reduction is 'avg'"),
        ("--loss-option axis=1", 2, "need --loss"),
        ("--optimizer adamw --optimizer-option beta1=fast", 2, "must be like 0.9"),
        ("--optimizer sgd --optimizer-option lr=1", 2, "the input 'learning_rate'"),
        ("--padding-idx w=0", 2, "looks up the rows of a table 'w'"),
    ],
)
def test_mistakes(prism, tmp_path, arguments, status, message):
    onnx.save(parse(AFFINE), "m.onnx")
    finished = prism("grad", "m.onnx", "-o", "g.onnx", *arguments.split())
    assert finished.status == status and message in finished.said
    assert not (tmp_path / "g.onnx").exists()
