"""An oracle counts only where it is sound, and two that disagree make no pass."""

import contextlib
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.io.model import Model
from onnx_prism.verification.comparison import Tolerance, compare
from onnx_prism.verification.oracles import evaluators, on_onnxruntime, on_reference
from onnx_prism.verification.oracles.evaluators import ONNXRUNTIME, REFERENCE, EvaluationError, LoadError, NodeByNode
from prism_passes.dialect.operators import RANDOM, standard_domains
from prism_passes.dialect.types import HALVES
from prism_passes.targets.target import Accept
from samples import samples_of
from support import MODELS, ROOT, mutants, onnx_cases, parse, run_onnxruntime, run_reference, slow_unless
from support.node_tests import is_random
from support.opinions import opinions


def at_opset(opset, text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')


def softmax(opset):
    return at_opset(opset, "g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }")


def lstm(attributes="", dtype="float", lengths=""):
    inputs = f"{dtype}[4,2,3] x, {dtype}[1,8,3] w, {dtype}[1,8,2] r"
    node = f'y = LSTM<hidden_size = 2{attributes}>(x, w, r, "", "{lengths}")'
    return at_opset(18, f"g ({inputs}) => ({dtype}[4,1,2,2] y) <int32[2] lengths = {{4, 2}}> {{ {node} }}")


DISREGARDED = {"opset": (softmax(11), softmax(13)), "clip": (lstm(", clip = 0.1"), lstm())}


@pytest.mark.parametrize("pair", DISREGARDED.values(), ids=DISREGARDED)
def test_a_meaning_that_the_reference_disregards(verdict, pair):
    assert verdict(*pair) == verdict(*pair[::-1]) == "differ"


@pytest.mark.parametrize("pair", DISREGARDED.values(), ids=DISREGARDED)
@pytest.mark.usefixtures("without_onnxruntime")
def test_a_bare_install_says_what_it_needs(verify, pair):
    for status, _, said in verify(*pair), verify(*pair[::-1]):
        assert status == 1 and "inconclusive" in said and said.endswith("run: pip install onnxruntime\n")


@pytest.mark.parametrize("path", [ROOT / "examples/classifier.onnxtext", MODELS / "mlp_legacy.onnx"], ids=str)
@pytest.mark.usefixtures("without_onnxruntime")
def test_a_bare_install_verifies(prism, path):
    status, printed, _ = prism("decompose", path, "-o", "out.onnx", "--verify")
    assert status == 0 and "against the original on onnx's reference evaluator" in printed


def test_an_old_build_is_named(verify, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.22.1")
    monkeypatch.setattr("onnxruntime.package_name", "onnxruntime-gpu")
    assert "pip install --upgrade onnxruntime-gpu" in verify(softmax(11), softmax(11)).said


def test_a_type_that_only_an_unsound_oracle_has(verdict):
    model = lstm(dtype="double", lengths="lengths")
    assert verdict(model, onnx_prism.decompose(model, ops=["LSTM"])) == "agree"
    assert verdict(model, onnx_prism.decompose(lstm(dtype="double"), ops=["LSTM"])) == "differ"


def test_a_fault_of_onnxruntime_is_not_the_standard(verdict):
    def pool(attributes):
        node = f"y = AveragePool<kernel_shape = [3], dilations = [2], {attributes}>(x)"
        return at_opset(19, f"g (float[1,1,9] x) => (y) {{ {node} }}")

    assert verdict(pool('auto_pad = "SAME_UPPER"'), pool("pads = [1, 1]")) == "differ"
    assert verdict(pool('auto_pad = "SAME_UPPER"'), pool("pads = [2, 2]")) == "agree"


def test_oracles_that_disagree_make_no_pass(verdict, monkeypatch):
    """As if the reference's fault were not known yet."""
    trusting = replace(on_reference._target(), accepted={"Softmax": [Accept()]}, vetoes={})
    monkeypatch.setattr(on_reference, "_target", lambda: trusting)
    assert verdict(softmax(11), softmax(13)) == "inconclusive"


def test_a_model_that_no_runtime_loads_is_no_pass(verify):
    before = at_opset(13, "g (int32[3] x, int32 low) => (int32[3] y) { y = Clip(x, low) }")
    after = onnx.ModelProto.FromString(before.SerializeToString())
    after.opset_import[0].version = 11
    assert "it is not valid ONNX" in verify(before, after).said


@pytest.mark.parametrize("kind", ["MatMulInteger", "QLinearConv", "QGemm", "MatMulIntegerToFloat"])
def test_products_of_bytes_on_a_processor_that_saturates(monkeypatch, kind):
    monkeypatch.setattr(on_onnxruntime, "processor_saturates", lambda: True)
    shifted = 0
    for sample in samples_of(kind):
        with contextlib.suppress(LoadError):
            actual = NodeByNode(Model(sample.model(), "m"), [ONNXRUNTIME])(sample.feeds())
            assert not compare(expected_of(sample), list(actual.values()), Tolerance(atol=1)).problem, sample
            shifted += 1
    assert shifted


def expected_of(sample):
    """Without VNNI, plain onnxruntime saturates."""
    run = run_reference if sample.kind == "QLinearConv" else run_onnxruntime
    return sample.expected or run(sample.model(), sample.feeds())


def test_a_function_with_a_default_attribute(verdict):
    function = """<domain: "local", opset_import: ["" : 18]>
        leaky <slope: float = 0.3> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""
    called = parse(f"g (float[9] x) => (float[9] y) {{ y = local.leaky(x) }} {function}")
    assert verdict(called, parse("g (float[9] x) => (float[9] y) { y = LeakyRelu<alpha = 0.3>(x) }")) == "agree"
    assert verdict(called, parse("g (float[9] x) => (float[9] y) { y = LeakyRelu(x) }")) == "differ"


CONTROL_FLOW = {"Constant", "If", "Loop", "Scan"}
CONTROL_FLOW |= {kind for kind in standard_domains() if "Sequence" in kind or "Optional" in kind}


@pytest.mark.parametrize("preference", [[ONNXRUNTIME, REFERENCE], [REFERENCE]], ids=str)
def test_the_interpreter_passes_onnx_tests_of_control_flow(preference):
    ran = 0
    for name, case in onnx_cases().items():
        nodes = case.model.graph.node
        if any(node.op_type in CONTROL_FLOW for node in nodes) and not is_random(case):
            inputs, expected = case.data_sets[0]
            feeds = {info.name: as_value(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
            with contextlib.suppress(LoadError):
                actual = NodeByNode(evaluators.inlined(Model(case.model, name)), preference)(feeds)
                assert not compare([*map(as_value, expected)], [*actual.values()], Tolerance(1e-3)).problem, name
                ran += 1
    assert ran > 30


def as_value(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) if np.isscalar(x) else x


QUICK = ("AveragePool", "DFT", "GroupNormalization", "LSTM", "MaxPool", "QuantizeLinear", "Softmax")
ATTRIBUTES_DECIDE_THE_DOMAIN = ("Cast", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
TRUSTED = sorted({name.rpartition(".")[2] for name in on_reference._target().accepted} - {*RANDOM, *CONTROL_FLOW})


@pytest.mark.parametrize("kind", slow_unless(QUICK, TRUSTED))
def test_the_reference_is_sound_where_it_is_trusted(kind):
    """Against each sample's own results, and against onnxruntime with other attributes and in other opsets."""
    random, compared = np.random.default_rng(0), 0
    for sample in samples_of(kind):
        feeds = sample.feeds()
        is_half = any(x.dtype in HALVES for x in feeds.values())
        tolerance = Tolerance() if is_half else Tolerance(max(sample.rtol, 1e-3), max(sample.atol, 1e-4))
        actual, theirs = (results_on(oracle, sample.model(), feeds) for oracle in (REFERENCE, ONNXRUNTIME))
        expected = opinions(sample)[0] if sample.formula or sample.expected else theirs
        if actual is None or expected is None:
            continue
        with np.errstate(over="ignore"):
            expected = [np.asarray(y).astype(like.dtype) for y, like in zip(expected, actual, strict=True)]
        assert not (problem := compare(expected, actual, tolerance).problem), f"{sample}: {problem}"
        compared += 1
        if compare(theirs, actual, tolerance).problem or is_half:
            continue  # onnxruntime is no judge here
        for mutation in [mutants.opset, *([] if kind in ATTRIBUTES_DECIDE_THE_DOMAIN else [mutants.attribute])] * 3:
            if mutant := mutants.mutant_of(sample.model(), mutation, random):
                both = [results_on(oracle, mutant[0], feeds) for oracle in (ONNXRUNTIME, REFERENCE)]
                problem = None not in both and compare(*both, tolerance).problem
                assert not problem, f"{sample}, {mutant[1]}: {problem}"
    assert compared


def results_on(oracle, model, feeds):
    with contextlib.suppress(EvaluationError):
        return [*NodeByNode(Model(model, "m"), [oracle])(feeds).values()]
