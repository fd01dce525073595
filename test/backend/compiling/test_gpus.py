"""Modules for GPUs. Each is run where there is such a device, which for Vulkan may be Mesa's software driver.

A device that is named in REQUIRED_DEVICES must be there. ROCM_ARCH names the architecture of an AMD GPU.
"""

from contextlib import nullcontext

import numpy as np
import pytest

import onnx_prism
from support import (
    BFLOAT16,
    MODELS,
    assert_close,
    assert_same_outputs,
    loss_model,
    lowered_text,
    parse,
    run_onnxruntime,
    slow_unless,
)
from support.devices import arch_here, is_here
from support.exports import NAMES, check_against_pytorch, check_gradients
from support.families import FAMILIES, check_family, family_model
from support.loss_formula import RTOL, expected_loss

GPUS = ("cuda", "rocm", "vulkan", "metal")
LOSS = loss_model(["N", "C"], ignore_index=-100)


def on(device, model):
    """Not cached: as long as a Vulkan module lives, one of its threads keeps a core busy."""
    return onnx_prism.compile(model, device=device, arch=arch_here(device))


@pytest.mark.parametrize("device", GPUS)
def test_a_saved_module_runs_or_names_the_missing_device(device, prism):
    model, arch = (
        MODELS / "mlp_legacy.onnx",
        ["--arch", name] if (name := is_here(device) and arch_here(device)) else [],
    )
    assert prism("compile", model, "-o", "m.vmfb", "--device", device, *arch)[0] == 0
    status, _, message = prism("run", "m.vmfb", "--inputs", model.with_suffix(".npz"))
    if is_here(device):
        assert status == 0
        check_against_pytorch("mlp_legacy", onnx_prism.load("m.vmfb").run)
    else:
        assert status == 1 and f"m.vmfb: error: it needs a {device} device, and none is available" in message


@pytest.mark.parametrize("device", GPUS)
def test_broadcast_along_an_inner_axis(device):
    model = parse("g (float[n, 5, h, w] x) => (float[n, 5, h, w] y) { y = Softmax<axis = 1>(x) }")
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 5, 14, 14)).astype("f4")}
    assert_same_outputs(on(device, model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_every_model_compiles(path, device):
    module = onnx_prism.compile(path, device=device, arch=arch_here(device) if is_here(device) else None)
    assert "loss" in module.output_names
    if is_here(device) and path.stem in NAMES:
        check_against_pytorch(path.stem, module.run)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("name", slow_unless(["mlp_dynamo"], NAMES))
def test_gradients(name, device):
    check_gradients(name, device=device, arch=arch_here(device))


@pytest.mark.slow
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_lowering(family, device, request):
    if (family, device) == ("windows and orders", "vulkan"):
        request.applymarker(pytest.mark.xfail(raises=onnx_prism.Error, reason="one size gives an empty tensor"))
    model = family_model(FAMILIES[family])
    for node in model.graph.node if family == "integers and logic" else ():
        if node.op_type == "Cast" and node.attribute[0].i != 9:  # to types that some GPUs lack
            node.attribute[0].i = 6 if node.attribute[0].i in (2, 6) else 1
    check_family(family, model, on(device, model))


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("shape", slow_unless([(5, 7)], [(1, 1), (5, 7), (3, 100_003), (100_003, 3)]))
def test_loss(shape, device):
    random = np.random.default_rng(0)
    scores, labels = random.normal(0, 30, shape).astype("f4"), random.integers(0, shape[1], shape[0])
    labels[1::3] = -100
    (loss,) = on(device, LOSS).run({"x": scores, "t": labels})
    assert_close(loss, expected_loss(scores, labels, ignore_index=-100)[0], rtol=2e-6)


@pytest.mark.parametrize("device", GPUS)
def test_stray_labels_and_empty_batches(device):
    module, scores = on(device, LOSS), np.zeros((100_000, 4), "f4")
    for stray in 4, -1, 2**32 + 1:
        with pytest.raises(onnx_prism.Error, match=r"label is outside the classes|'t' holds 4294967297.*32 bits"):
            module.run({"x": scores, "t": np.append(np.zeros(99_999, "i8"), stray)})
    with pytest.raises(onnx_prism.Error, match="a tensor is empty") if device == "vulkan" else nullcontext():
        assert np.isnan(module.run({"x": scores[:0], "t": np.zeros(0, "i8")})[0])
    assert_close(module.run({"x": scores[:1], "t": np.array([3])})[0], np.log(4), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_half_precision(dtype, device):
    scores, labels = np.random.default_rng(0).normal(0, 3, (5, 7)).astype(dtype), np.arange(5)
    results = on(device, loss_model(["N", 7], dtype, log_prob=True)).run({"x": scores, "t": labels})
    for actual, expected in zip(results, expected_loss(scores, labels), strict=True):
        assert_close(actual, expected, rtol=RTOL[str(dtype)])


def test_what_is_computed_in_float64_elsewhere():
    model = parse("""g (float[N] x, float[N] y, float[M] terms) => (sine, cosine, rest, power, total) {
        sine = Sin(x)  cosine = Cos(x)  rest = Mod<fmod=1>(x, y)  power = Pow(y, cosine)
        total = ReduceSum<keepdims=0>(terms)
    }""")
    x = np.append(np.geomspace(1e-3, 3e38, 997) * (-1) ** np.arange(997), [0, np.inf, np.nan]).astype("f4")
    y, terms = np.geomspace(1e-3, 1e3, 1000).astype("f4"), np.random.default_rng(0).random(3_000_001, "f4")
    sine, cosine, rest, power, total = on("vulkan", model).run({"x": x, "y": y, "terms": terms})
    with np.errstate(invalid="ignore"):
        assert_close(sine, np.sin(x.astype("f8")), rtol=0, atol=1e-6)
        assert_close(cosine, np.cos(x.astype("f8")), rtol=0, atol=1e-6)
        assert_close(rest, np.fmod(x, y), rtol=0)
    assert_close(power[:-2], (y.astype("f8") ** cosine)[:-2], rtol=1e-5)
    assert_close(total, terms.sum(dtype="f8"), rtol=2e-6)


def test_int64_in_32_bits_is_right_or_an_error():
    table = ", ".join(map(str, range(-1000, 1000)))
    module = on(
        "vulkan",
        parse(f"""g (int64[N] i, float[N] x) => (a, b, c, d, e, f) <int64[2000] table = {{{table}}}> {{
            [square] a = Mul(i, i)  [total] b = ReduceSum(a)  [whole] c = Cast<to=7>(x)
            d = ArgMin(i)  e = ReduceMax(i)  f = Gather(table, d)
        }}"""),
    )
    results = module.run({"i": np.array([-7, -40_000]), "x": np.array([2e9, -2.5], "f4")})
    assert [x.tolist() for x in results] == [[49, 16 * 10**8], [16 * 10**8 + 49], [2 * 10**9, -2], [1], [-7], [-999]]
    assert {x.dtype for x in results} == {np.dtype("i8")}
    for node, i, x in ("square", 65_536, 0), ("total", 40_000, 0), ("whole", 0, 3e9):
        with pytest.raises(onnx_prism.Error, match=f"'{node}'.*beyond the 32 bits"):
            module.run({"i": np.full(2, i), "x": np.full(2, x, "f4")})


@pytest.mark.parametrize(
    ("device", "text", "message"),
    [
        ("vulkan", "g (double[2] x) => (y) { y = Neg(x) }", "input 'x'.*has no float64"),
        ("metal", "g (float[2] x) => (y) { [widen] y = Cast<to=11>(x) }", "'widen'.*float64, which this device lacks"),
        ("vulkan", "g () => (y) { y = Constant<value_int=4294967296>() }", "output 'y'.*4294967296"),
        ("vulkan", "g (uint64[2] x) => (y) { y = Abs(x) }", "has no uint64.*--arch"),
        ("vulkan", "g (int64[2] x) => (y) <int64 c = {4294967296}> { [sum] y = Add(x, c) }", "'sum'.*4294967296"),
    ],
)
def test_refusals(device, text, message):
    with pytest.raises(onnx_prism.Error, match=message):
        lowered_text(parse(text), device)


def test_an_architecture_that_iree_gets_wrong():
    with pytest.raises(onnx_prism.Error, match="loses bools"):
        onnx_prism.compile(LOSS, device="vulkan", arch="adreno")


@pytest.mark.parametrize("device", GPUS)
def test_an_unknown_architecture(device, prism):
    status, _, message = prism(
        "compile", MODELS / "mlp_legacy.onnx", "-o", "m.vmfb", "--device", device, "--arch", "z9"
    )
    assert status == 2 and f"no {device} architecture 'z9'; try the default" in message
