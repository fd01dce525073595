"""Every gradient rule, and every operator that is differentiated through its decomposition, against differences."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest

import onnx_prism
from prism_passes.rewrite.rule import all_gradients, all_rules
from samples import samples_of
from support import NLL, SCE, loss_model, parse, run_reference

STRAIGHT_THROUGH = {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"}
"""These are no derivatives; see test_quantized.py."""
WITH_A_RULE = sorted({rule.kind for rule in all_gradients()} - STRAIGHT_THROUGH)
DECOMPOSED = sorted(
    {rule.kind for rule in all_rules() if rule.domains is None} - {*WITH_A_RULE, *STRAIGHT_THROUGH, "Bernoulli"}
)
EXPECTED_OF_NETWORKS = [
    *("Attention", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "Einsum", "GRU"),
    *("GlobalAveragePool", "GlobalMaxPool", "GridSample", "GroupNormalization", "InstanceNormalization", "LRN", "LSTM"),
    *("LpNormalization", "MaxPool", "Mean", "Mish", "RMSNormalization", "RNN", "Resize", "RotaryEmbedding", "Sum"),
]
SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "Dropout": (1,), SCE: (2,), NLL: (2,)}
"""Float inputs that stop the gradient on purpose."""
LARGEST_INPUT = 1000
SAMPLES_IN_A_QUICK_RUN = 2


def smooth_version(sample):
    """Samples like round numbers and ties, where differences say nothing; so the floats are moved a little."""
    random, inputs, constants = np.random.default_rng(0), list(sample.inputs), set()
    for index, x in enumerate(inputs):
        if x is None:
            continue
        if x.size > LARGEST_INPUT or x.dtype.isbuiltin != 1 or (x.dtype.kind == "f" and not np.all(np.abs(x) < 300)):
            return None
        if x.dtype.kind == "f" and index not in SETTINGS.get(sample.kind, ()):
            moved = x * random.uniform(0.97, 0.99, x.shape) + random.uniform(1e-3, 2e-3, x.shape)
            inputs[index] = np.asarray(moved).astype(x.dtype)
        else:
            constants.add(index)
    return replace(sample, inputs=inputs, constants=tuple(constants))


def checkable(kind):
    """The samples with float inputs and a float result that onnx's evaluator computes."""
    for sample in filter(None, map(smooth_version, samples_of(kind))):
        try:
            result = np.asarray(run_reference(sample.model(), sample.feeds())[0])
        except Exception:  # the evaluator has no common error for what it lacks
            continue
        if sample.feeds() and result.size and result.dtype.kind == "f" and np.isfinite(result).all():
            yield sample


def is_differentiated(sample):
    """False if it is refused by name; a wrong gradient fails the test."""
    try:
        with warnings.catch_warnings(action="ignore"):
            onnx_prism.check_grad(sample.model(), sample.feeds(), wrt=list(sample.feeds()))
    except onnx_prism.Error as error:
        assert "cannot be differentiated" in str(error) and sample.kind in str(error), f"{sample}: {error}"
        return False
    return True


def passes(sample):
    """Whether it is differentiated with static shapes. With dynamic ones it has to be right too, or refused."""
    if not is_differentiated(sample):
        return False
    is_differentiated(replace(sample, is_dynamic=True))
    return True


def spread(samples, count):
    return samples[:: max(len(samples) // count, 1)][:count]


@pytest.mark.parametrize("kind", sorted({*WITH_A_RULE, *EXPECTED_OF_NETWORKS}))
def test_gradient(kind):
    samples = spread(list(itertools.islice(checkable(kind), 12)), SAMPLES_IN_A_QUICK_RUN)
    assert sum(map(passes, samples)), "no sample reaches this gradient; add one under test/backend/samples"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*WITH_A_RULE, *DECOMPOSED])
def test_gradient_is_right_or_refused_on_every_sample(kind):
    passed = [passes(sample) for sample in checkable(kind)]
    assert any(passed) or kind not in (*WITH_A_RULE, *EXPECTED_OF_NETWORKS)


def test_no_gradient_passes_a_draw():
    """Differences cannot judge Bernoulli, since each run draws anew."""
    model = parse("g (float[3] p) => (float y) { b = Bernoulli(p) s = Add(b, p) y = ReduceSum<keepdims = 0>(s) }")
    _, gradient = run_reference(onnx_prism.grad(model, wrt="p"), {"p": np.array([0.2, 0.5, 0.9], "f4")})
    np.testing.assert_array_equal(gradient, 1)


@pytest.mark.parametrize("ignore_index", [None, 0, -1])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(5,), (2,), (2, 3, 2)])
@pytest.mark.parametrize("kind", [SCE, NLL])
def test_loss_matrix(kind, shape, reduction, weighted, ignore_index):
    random, classes = np.random.default_rng(1), 4
    labels = random.integers(0, classes, shape)
    labels.flat[:2] = 1, ignore_index or 0
    feeds = {"x": random.normal(0, 2, (shape[0], classes, *shape[1:])), "t": labels}
    feeds |= {"w": random.uniform(0.5, 2, classes)} if weighted else {}
    options = {"reduction": reduction, "ignore_index": ignore_index}
    model = loss_model([None] * (len(shape) + 1), kind=kind, weighted=weighted, **options)
    differences = onnx_prism.check_grad(model, feeds, rtol=1e-7)
    assert list(differences) == ["x"]  # labels and class weights stop the gradient
