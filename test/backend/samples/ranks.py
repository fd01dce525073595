"""Calls of many axes, from the samples with which toolchains are probed."""

import numpy as np

from onnx_prism.toolchains.cases import case_of
from onnx_prism.toolchains.samples.operands import SHAPES
from onnx_prism.toolchains.samples.plainest import BROADCASTING, OF_ANY_RANK
from prism_passes.dialect.attributes import python_value
from prism_passes.rewrite.rule import all_rules
from samples import Sample, ints, normal, sampler

KINDS = sorted({x.kind for x in all_rules() if x.binding.function.__module__.endswith(("ranks", "broadcasting"))})
SHAPE = 2, 3, 1, 2, 4, 3


def converted(sample):
    case = case_of(sample, 22)
    node, stored = case.proto.graph.node[-1], {x.name: x for x in case.proto.graph.initializer}
    given = zip(node.input, case.call.operands, strict=True)
    inputs = [case.feeds.get(name, x and x.constant) for name, x in given]
    constants = tuple(index for index, name in enumerate(node.input) if name in stored)
    attributes = {name: python_value(proto) for name, proto in case.call.attributes.items()}
    return Sample(sample.kind, inputs, attributes, outputs=sample.outputs, constants=constants, atol=1e-5)


@sampler(*KINDS)
def of_six_axes(kind, random):
    yield converted(OF_ANY_RANK[kind](SHAPES[6]))
    if make := BROADCASTING.get(kind):
        for first, second in ((2, 1, 3, 1, 2, 1), (1, 2, 1, 3, 1, 2)), (SHAPE, (2, 1, 1)):
            yield Sample(kind, [make(first).inputs[0], make(second).inputs[1]], make(first).attributes)


@sampler("Transpose")
def in_any_order(kind, random):
    for _ in range(12):
        yield Sample(kind, [normal(random, *SHAPE)], {"perm": random.permutation(6).tolist()})
    yield Sample(kind, [normal(random, *SHAPE)])


@sampler("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def over_scattered_axes(kind, random):
    for axes, keeps in ((0, 2, 4), 0), ((-1, 1, 2), 1), ((2,), 0):
        yield Sample(kind, [normal(random, *SHAPE), ints(*axes)], {"keepdims": keeps}, constants=(1,), atol=1e-5)


@sampler("Expand", "Gather", "MatMul", "Pad", "Slice", "Tile", "Where")
def along_several_axes(kind, random):
    x = normal(random, *SHAPE)
    first, *settings = {
        "Expand": [normal(random, 3, 1, 1, 4, 1), ints(2, 1, 2, 2, 4, 3)],
        "Gather": [normal(random, 3, 2), ints(0, 1, 2).reshape(1, 3, 1, 1)],
        "MatMul": [x, normal(random, 3, 2, 1, 3, 2)],
        "Pad": [x, ints(1, 0, 0, 0, -1, 0, 0, 2, 0, 0, 1, 0)],
        "Slice": [x, ints(1, -1), ints(9, 0), ints(1, -2), ints(1, -2)],
        "Tile": [x, ints(2, 1, 3, 1, 1, 2)],
        "Where": [normal(random, 3, 1, 1, 4, 1) > 0, x, np.array(1, "f4")],
    }[kind]
    yield Sample(kind, [first, *settings], constants=tuple(range(1, 1 + len(settings))), atol=1e-5)
