"""onnxruntime's training operators. A gradient's expected value comes from differences of its forward formula."""

import functools
import itertools
import math

import numpy as np

from samples import Sample, ints, normal, sampler
from support.loss_formula import expected_gradient, expected_loss

Private = functools.partial(Sample, domain="com.microsoft")
NOT_AS_IN_THE_ORACLE = "by the standard"
"""Labels a case in which onnxruntime's training kernels part from the standard, or have no kernel."""
REDUCTIONS = ("none", "sum", "mean")


def derivative(function, dy, *arguments, by=0):
    """Of sum(dy * function(arguments))."""
    x, result = arguments[by], np.zeros(arguments[by].shape)
    for position in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[position] = 1e-6 * max(abs(x[position]), 1)
        above, below = (function(*arguments[:by], x + each, *arguments[by + 1 :]) for each in (step, -step))
        result[position] = np.sum(dy * (above - below)) / (2 * step[position])
    return result


def derivatives(function, dy, *arguments):
    wide = [x.astype("f8") for x in arguments]
    return [derivative(function, dy, *wide, by=index).astype("f4") for index in range(len(wide))]


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2


def fast_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


FROM_INPUT = {
    "ReluGrad": lambda x: np.maximum(x, 0),
    "GeluGrad": gelu,
    "FastGeluGrad": fast_gelu,
    "QuickGeluGrad": lambda x: x * sigmoid(1.702 * x),
    "BiasGeluGrad_dX": lambda x, bias: gelu(x + bias),
    "BiasFastGeluGrad_dX": lambda x, bias: fast_gelu(x + bias),
}
FROM_RESULT = {"SigmoidGrad": sigmoid, "TanhGrad": np.tanh, "LeakyReluGrad": lambda x: np.maximum(x, 0.01 * x)}


@sampler(*FROM_INPUT)
def activation_from_input(kind, random):
    inputs = [normal(random, 3, 4), normal(random, 3, 4), *[normal(random, 4)] * kind.startswith("Bias")]
    yield Private(kind, inputs, formula=functools.partial(derivative, FROM_INPUT[kind]), atol=1e-5)


@sampler(*FROM_RESULT)
def activation_from_result(kind, random):
    dy, x = normal(random, 3, 4), normal(random, 3, 4)
    yield Private(kind, [dy, FROM_RESULT[kind](x)], expected=derivatives(FROM_RESULT[kind], dy, x))


@sampler("DivGrad")
def quotient(kind, random):
    dy, a, b = normal(random, 2, 3, 4), normal(random, 3, 1), normal(random, 2, 1, 4) + 4
    yield Private(kind, [dy, a, b], outputs=2, expected=derivatives(np.divide, dy, a, b))


@sampler("DropoutGrad")
def dropout(kind, random):
    dy, mask = normal(random, 3, 4), random.random((3, 4)) < 0.6
    yield Private(kind, [dy, mask], formula=lambda dy, mask: dy * mask * 2)
    yield Private(kind, [dy, mask, np.array(0.25, "f4"), np.array(True)], expected=[dy * mask / np.float32(0.75)])


def standardized(x, axes, *, is_centered=True):
    mean = x.mean(axes, keepdims=True) * is_centered
    inverse = 1 / np.sqrt(((x - mean) ** 2).mean(axes, keepdims=True) + 1e-5)
    return (x - mean) * inverse, mean, inverse


@sampler("LayerNormalizationGrad", "InvertibleLayerNormalizationGrad", "SimplifiedLayerNormalizationGrad")
def layer_normalization(kind, random):
    is_centered = not kind.startswith("Simplified")
    for axis, axes in (-1, (2,)), (1, (1, 2)):
        dy, x = normal(random, 2, 3, 4), normal(random, 2, 3, 4)
        scale, bias = normal(random, *x.shape[axis:]) / 4 + 1, normal(random, *x.shape[axis:])
        z, mean, inverse = standardized(x, axes, is_centered=is_centered)

        def forward(x, scale, bias, axes=axes):
            return standardized(x, axes, is_centered=is_centered)[0] * scale + bias

        saved = {"L": [x, scale, mean], "I": [z * scale + bias, scale, bias], "S": [x, scale]}[kind[0]]
        expected = derivatives(forward, dy, x, scale, bias)[: 2 + is_centered]
        yield Private(kind, [dy, *saved, inverse], {"axis": axis}, outputs=len(expected), expected=expected, atol=1e-5)


@sampler("BatchNormalizationGrad", "BatchNormInternal")
def batch_normalization(kind, random):
    dy, x, axes = normal(random, 2, 3, 4), normal(random, 2, 3, 4), (0, 2)
    scale, bias, running_mean, running_variance = (random.uniform(0.5, 2, 3).astype("f4") for _ in range(4))
    _, mean, inverse = map(np.ravel, standardized(x, axes))

    def forward(x, scale, bias):
        return standardized(x, axes)[0] * scale[:, None] + bias[:, None]

    if kind == "BatchNormalizationGrad":
        inputs, expected = [dy, x, scale, mean, inverse], derivatives(forward, dy, x, scale, bias)
    else:
        inputs, running = (
            [x, scale, bias, running_mean, running_variance],
            [(running_mean, mean), (running_variance, x.var(axes))],
        )
        expected = [forward(x, scale, bias), *(0.9 * old + 0.1 * new for old, new in running), mean, inverse]
    yield Private(kind, inputs, {"epsilon": 1e-5}, outputs=len(expected), expected=expected, atol=1e-5)


@sampler("GatherGrad", "GatherElementsGrad", "GatherNDGrad", "SliceGrad")
def picked_elements(kind, random):
    x, shape, pairs = normal(random, 3, 4, 2), ints(3, 4, 2), ints(1, 3, 0, 0, 1, 3).reshape(3, 2)
    rows, elements = ints(2, -1, 0, 2).reshape(2, 2), random.integers(-4, 4, (3, 5, 2))
    cases = {
        "GatherGrad": [
            (lambda x: x[rows], [shape, rows, None], {}),
            (lambda x: x[:, rows], [shape, rows, None], {"axis": 1}),
            (lambda x: x[..., 1], [shape, np.array(1), None], {"axis": -1}),
        ],
        "GatherElementsGrad": [(lambda x: np.take_along_axis(x, elements, 1), [None, shape, elements], {"axis": 1})],
        "GatherNDGrad": [
            (lambda x: x[tuple(pairs.T)], [shape, pairs, None], {}),
            (lambda x: x[np.arange(3), pairs[:, 1]], [shape, pairs[:, 1:], None], {"batch_dims": 1}),
        ],
        "SliceGrad": [
            (lambda x: x[1:, -3:3], [None, shape, ints(1, -3), ints(99, 3)], {}),
            (lambda x: x[:, 3:0:-2], [None, shape, ints(3), ints(0), ints(1), ints(-2)], {}),
        ],
    }
    for pick, inputs, attributes in cases[kind]:
        dy = normal(random, *pick(x).shape)
        inputs = [dy if each is None else each for each in inputs]
        yield Private(kind, inputs, attributes, expected=derivatives(pick, dy, x))


@sampler("ATen")
def embedding(kind, random):
    table, ids, no = normal(random, 4, 2), ints(0, 2, 2), np.array(False)
    call = functools.partial(Sample, kind, domain="org.pytorch.aten", label=NOT_AS_IN_THE_ORACLE)
    yield call([table, ids, np.array(0), no, no], {"operator": "embedding"}, expected=[table[ids]])
    for row, by_frequency, rows in (0, no, [0, 0, 2, 0]), (-1, ~no, [1, 0, 1, 0]):
        inputs = [np.ones((3, 2), "f4"), ids, np.array(4), np.array(row), np.asarray(by_frequency), no]
        yield call(inputs, {"operator": "embedding_backward"}, expected=[np.outer(rows, [1, 1]).astype("f4")])


@sampler("ConcatTraining", "SplitTraining", "ReduceSumTraining", "Scale", "InPlaceAccumulatorV2")
def helpers(kind, random):
    a, b, yes = normal(random, 2, 3), normal(random, 2, 3), np.array([True])
    cases = {
        "ConcatTraining": [([a, b[:, :1]], {"axis": -1}, [np.hstack([a, b[:, :1]]), ints(3, 1)])],
        "SplitTraining": [([a, ints(1, 2)], {"axis": 1}, [a[:, :1], a[:, 1:]])],
        "ReduceSumTraining": [
            ([a, ints(-1)], {"keepdims": 0}, [a.sum(-1)]),
            ([a, ints()], {"noop_with_empty_axes": 1}, [a]),
        ],
        "Scale": [([a, np.array([4], "f4")], {}, [a * 4]), ([a, np.array(4)], {"scale_down": 1}, [a / 4])],
        "InPlaceAccumulatorV2": [
            ([a, b], {}, [yes, a + b]),
            ([a, b, yes], {}, [yes, b]),
            ([a, b, ~yes], {}, [yes, a + b]),
        ],
    }
    for inputs, attributes, expected in cases[kind]:
        yield Private(kind, inputs, attributes, outputs=len(expected), expected=expected)


@sampler("BroadcastGradientArgs")
def broadcast_axes(kind, random):
    for first, second, *axes in [
        ((2, 16, 1, 4), (1, 3, 4), (2,), (1, 0)),
        ((2, 3), (2, 3), (), ()),
        ((), (2, 3), (1, 0), ()),
        ((1, 1, 3), (1, 2, 1), (1,), (2,)),
    ]:
        yield Private(kind, [ints(*first), ints(*second)], outputs=2, expected=[ints(*each) for each in axes])


def single(arrays):
    return [np.asarray(array, "f4") for array in arrays]


@sampler(
    *("SoftmaxCrossEntropyLossGrad", "SoftmaxCrossEntropyLossInternalGrad", "SoftmaxCrossEntropyLossInternal"),
    *("NegativeLogLikelihoodLossInternal", "NegativeLogLikelihoodLossInternal2"),
)
def classes_second(kind, random):
    cases = itertools.product([(5,), (2, 3, 2)], REDUCTIONS, [False, True], [None, 0, -100])
    for shape, reduction, is_weighted, ignored in cases:
        x, t = normal(random, shape[0], 4, *shape[1:]), random.integers(0, 4, shape)
        t.flat[:2] = 1, ignored or 0
        w, index = (
            random.uniform(0.5, 2, 4).astype("f4") if is_weighted else None,
            None if ignored is None else np.array(ignored),
        )
        options = {"reduction": reduction, "ignore_index": ignored}
        loss, log_prob = single(expected_loss(x, t, w, normalize="Softmax" in kind, **options))
        dy, bias = normal(random, *loss.shape), normal(random, *x.shape)
        gradient = expected_gradient(dy, log_prob, t, w, **options)
        if kind.endswith("LossGrad"):
            yield Private(kind, [dy, log_prob, t, w], options, expected=single([gradient]))
        elif kind.endswith("Grad"):
            yield Private(
                kind, [dy, log_prob, t, w, index, bias], {"reduction": reduction}, expected=single([gradient + bias])
            )
        else:
            expected = [loss, log_prob][: 1 + ("Softmax" in kind)]
            yield Private(kind, [x, t, w, index], {"reduction": reduction}, outputs=len(expected), expected=expected)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@sampler(
    *("SoftmaxCrossEntropy", "SoftmaxCrossEntropyGrad"),
    *("SparseSoftmaxCrossEntropy", "SparseSoftmaxCrossEntropyGrad", "nll_loss"),
)
def classes_last(kind, random):
    is_soft = kind.startswith("Softmax")
    for reduction, is_weighted in itertools.product(
        ["mean"] if kind == "nll_loss" else REDUCTIONS, {False, not is_soft}
    ):
        x, t = normal(random, 2, 3, 4), random.integers(0, 4, (2, 3))
        targets = random.dirichlet(np.ones(4), (2, 3)).astype("f4") if is_soft else np.eye(4)[t]
        weights = np.array([[1, 0, 2], [0.5, 1, 0]] if is_weighted else np.ones((2, 3)), "f4")

        def forward(x, targets=targets, weights=weights, reduction=reduction):
            rows = -(log_softmax(x) * targets).sum(-1) * weights
            return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / weights.sum()}[reduction]

        labels, dy = [targets] if is_soft else [t, *[weights] * is_weighted], normal(random, *forward(x).shape)
        label = NOT_AS_IN_THE_ORACLE * (reduction == "none" or kind == "nll_loss")
        call = functools.partial(Sample, kind, domain="com.microsoft" * is_soft, opset=12, label=label)
        if kind == "nll_loss":
            for first, second in itertools.permutations([log_softmax(x), t]):
                yield call([first, second, *labels[1:]], opset=10, to_opset=10, expected=single([forward(x)]))
        elif kind.endswith("Grad"):
            yield call([dy, log_softmax(x), *labels], {"reduction": reduction}, expected=derivatives(forward, dy, x))
        else:
            yield call([x, *labels], {"reduction": reduction}, outputs=2, expected=single([forward(x), log_softmax(x)]))
