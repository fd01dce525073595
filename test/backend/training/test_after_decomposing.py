"""`grad` of a decomposed model gives the gradients of the original, or is refused."""

import contextlib
import warnings
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx_prism
from prism_passes.rewrite.rule import all_rules
from samples import samples_of
from support import MODELS, assert_close, parse, run_named, run_onnxruntime, slow_unless
from support.exports import NAMES, assert_same_gradient, recorded, session_of

TOO_LATE = "run grad on the original"
REWRITES = [
    *({"target": name} for name in ("core", "qnn", "rknn", "coreml", "tensorrt", "onnx-mlir-nnpa")),
    *({"opset": 11}, {"opset": 21}, {"ops": ["Identity", "Gather"]}),
]
X = np.array([[0, 1], [-2, 6]], "f4")


def summed(nodes, initializers="", marks=None):
    text = f"""g (float[2, 2] x) => (float y) <float[2] w = {{1, 1}} {initializers}> {{
        h = Mul(x, w)  {nodes}  y = ReduceSum<keepdims = 0>(z)
    }}"""
    model = parse(text)
    helper.set_metadata_props(model.graph.node[1], {f"onnx_prism.{key}": x for key, x in (marks or {}).items()})
    return model


def wide_batch_norm():
    """Statistics that are too large to be folded."""
    model = parse("""g (float[2, 2] x) => (float y) <int64[2] times = {1, 1000}> {
        h = Tile(x, times)  z = BatchNormalization(h, s, b, m, v)  y = ReduceSum<keepdims = 0>(z)
    }""")
    model.graph.initializer.extend(numpy_helper.from_array(np.ones(2000, "f4"), name) for name in "sbmv")
    return model


STATISTICS = ", float[2] s = {1, 2}, float[2] b = {1, 2}, float[2] m = {3, 4}, float[2] v = {1, 4}"
CASES = {
    "stop": lambda: summed("k = Identity(h)  z = Mul(k, h)", marks={"stop_gradient": "1"}),
    "padding": lambda: summed("z = Gather(h, ids)", ", int64[3] ids = {0, 1, 1}", {"padding_idx": "1"}),
    "relu": lambda: summed("z = Relu(h)"),
    "clip": lambda: summed("z = Clip(h, low, high)", ", float low = {0}, float high = {6}"),
    "statistics": lambda: summed("z = BatchNormalization(h, s, b, m, v)", STATISTICS),
    "wide statistics": wide_batch_norm,
    "training": lambda: summed("z, n, u = BatchNormalization<training_mode = 1>(h, s, b, m, v)", STATISTICS),
    "folded": lambda: summed("k = Neg(w)  z = Mul(h, k)"),
    "transposed": lambda: summed("z = Gemm<transB = 1>(h, t)", ", float[2, 2] t = {1, 2, 3, 4}"),
    "constant": lambda: summed("c = Constant<value = float[2] {3, 4}>()  z = Mul(h, c)"),
}


def stepped(model):
    with warnings.catch_warnings(action="ignore"):  # of a newer opset
        trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, optimizer="sgd"), learning_rate=1)
    trainer.step({"x": X})
    return trainer.state


def accepted(train, model):
    """What comes of training each rewritten model that is not refused. There is at least one."""
    results = []
    for options in REWRITES:
        try:
            results.append(train(onnx_prism.decompose(model, **options)))
        except onnx_prism.Error as error:
            assert any(words in str(error) for words in (TOO_LATE, "cannot be decomposed", "--input-shape"))
    assert results
    return results


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_the_same_or_refused(case):
    expected = stepped(CASES[case]())
    for state in accepted(stepped, CASES[case]()):
        assert state.keys() == expected.keys()
        for name in state:
            assert_close(state[name], expected[name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", ["stop", "relu", "wide statistics"])
def test_what_can_stay_the_same_is_not_refused(case):
    expected = stepped(CASES[case]())
    state = stepped(onnx_prism.decompose(CASES[case](), target="core"))
    assert state.keys() == expected.keys()
    for name in state:
        assert_close(state[name], expected[name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtext", ".mlir"])
def test_quantized_values_are_refused_once_they_are_floats(suffix, tmp_path):
    nodes = "q = QuantizeLinear(h, s)  r = DequantizeLinear(q, s)  k = Mul(r, last)  z = Add(k, h)"
    model = summed(nodes, ", float s = {0.5}, float[2] last = {1, 1}")
    twice = onnx_prism.decompose(onnx_prism.decompose(model, target="core"), opset=13)
    onnx_prism.save(twice, path := tmp_path / f"m{suffix}")
    for wrt in None, "x", "h":
        with pytest.raises(onnx_prism.Error, match=f"QuantizeLinear.*{TOO_LATE}"):
            onnx_prism.grad(path, wrt=wrt)
    assert run_named(onnx_prism.grad(path, frozen="w"), x=X)["last_grad"].tolist() == [0, 7]


@pytest.mark.parametrize("weight", ["float[2] w = {2, 3}", "float[1] w = {2}"])
def test_a_weight_that_is_folded_in_part_is_refused(weight):
    model = parse(f"g (float[2] x) => (float[2] y) <{weight}> {{ y = Sum(w, w, x, w) }}")
    with pytest.raises(onnx_prism.Error, match=r"folded a weight.* of 'w'"):
        onnx_prism.grad(onnx_prism.decompose(model, target="core"))


def test_a_folded_weight_may_be_frozen():
    model = onnx_prism.decompose(CASES["transposed"](), target="core")
    with pytest.raises(onnx_prism.Error, match=r"folded a weight.* of 't'"):
        onnx_prism.grad(model)
    for options in {"frozen": "t"}, {"wrt": "w*"}:
        assert run_named(onnx_prism.grad(model, **options), x=X)["w_grad"].tolist() == [-8, 42]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", slow_unless(["mlp_legacy"], NAMES))
def test_exports(name):
    path, arrays = MODELS / f"{name}.onnx", recorded(name)
    expected = session_of(onnx_prism.grad(path))(arrays)
    for results in accepted(lambda model: session_of(onnx_prism.grad(model))(arrays), path):
        assert results.keys() == expected.keys()
        for output in results:
            assert_same_gradient(results[output], expected[output])


def gradients_at_kinks(model, feeds, names):
    step = onnx_prism.grad(model, wrt=names)
    y = run_onnxruntime(model, feeds)[0]
    seed = {"y0_grad": np.random.default_rng(0).uniform(0.5, 1.5, y.shape).astype(y.dtype)} if y.ndim else {}
    results = run_named(step, **feeds, **seed)
    return {name: results[f"{name}_grad"] for name in names} if np.isfinite(y).all() else {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sorted({rule.kind for rule in all_rules() if rule.domains is None}))
def test_every_operator_at_its_kinks(kind):
    small = [x for x in samples_of(kind) if x.inputs and all(each is None or each.size < 600 for each in x.inputs)]
    samples = [x for x in small if x.inputs[0] is not None and x.inputs[0].dtype == np.float32]
    for sample in samples[:: max(len(samples) // 3, 1)]:
        x = np.random.default_rng(0).choice(np.array([0, 0, 1, -1, 3, -3, 0.5, 2.5, 6], "f4"), sample.inputs[0].shape)
        given = [index for index, each in enumerate(sample.inputs) if each is not None]
        sample = replace(sample, inputs=[np.asarray(x), *sample.inputs[1:]], constants=tuple(given[1:]))
        for name in (f"x{index}" for index in given if sample.inputs[index].dtype == np.float32):
            try:
                expected = gradients_at_kinks(sample.model(), sample.feeds(), [name])
            except Exception:  # it has no gradient, or onnxruntime has no kernel; its errors have no base class
                continue
            for options in [*REWRITES, {"ops": [kind]}] if expected else ():
                with contextlib.suppress(onnx_prism.Error):
                    found = gradients_at_kinks(onnx_prism.decompose(sample.model(), **options), sample.feeds(), [name])
                    finite = np.isfinite(expected[name])
                    assert_close(found[name][finite], expected[name][finite], rtol=2e-3, atol=2e-4)
