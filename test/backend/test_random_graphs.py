"""Random graphs with dynamic sizes, compiled and compared with onnxruntime. These find what IREE fuses wrongly."""

import numpy as np
import pytest
from onnx import helper

import onnx_prism
from support import assert_same_outputs, declare, model_of, run_onnxruntime

SIZES = [{"A": 2, "B": 3, "C": 5}, {"A": 1, "B": 17, "C": 1}, {"A": 4, "B": 1, "C": 19}]
INPUTS = {"x": ["A", "B", 8], "y": ["B", 8], "z": ["A", "C", 8], "u": ["A", 1, "C"], "v": [8, 6]}
END = 2**63 - 1


def recipes(random, rank):
    """Operators to try: the kind, how many tensors it takes, its constant inputs and its attributes."""
    axis = int(random.integers(-rank, rank))
    yield from [(kind, 1, [], {}) for kind in ("Tanh", "Neg", "Sigmoid")]
    yield from [(kind, 2, [], {}) for kind in ("Add", "Mul", "Max", "Sub", *["MatMul"] * 8)]
    yield from [("Transpose", 1, [], {"perm": random.permutation(rank).tolist()})] * 3
    yield from [(kind, 1, [], {"axis": axis}) for kind in ("Softmax", "LogSoftmax", "Flatten")]
    yield from [(kind, 1, [[axis]], {"keepdims": int(random.integers(2))}) for kind in ("ReduceMean", "ReduceMax")]
    yield "Concat", 2, [], {"axis": axis}
    yield "Unsqueeze", 1, [[axis]], {}
    yield "Reshape", 1, [[0, -1, 2]], {}
    yield "Reshape", 1, [[-1, 2, 4]], {}
    yield "Expand", 1, [[2, *[1] * int(random.integers(rank + 1))]], {}
    yield "Tile", 1, [random.integers(1, 3, rank)], {}
    yield "Slice", 1, [[1], [END], [axis]], {}
    yield "Slice", 1, [[-1], [-END], [axis], [-2]], {}
    yield "Pad", 1, [random.integers(0, 3, 2 * rank)], {"mode": str(random.choice(["constant", "edge"]))}
    yield "Gather", 1, [[0, -1]], {"axis": axis}
    yield "Gather", 1, [-1], {"axis": axis}
    yield "CumSum", 1, [axis], {}
    yield "Trilu", 1, [], {}


def random_graph(seed, node_count=25):
    """Keeps whichever random operators onnxruntime accepts at every size."""
    random, nodes, constants = np.random.default_rng(seed), [], {}
    samples = [
        {name: random.normal(size=[sizes.get(d, d) for d in shape]).astype("f4") for name, shape in INPUTS.items()}
        for sizes in SIZES
    ]
    while len(nodes) < node_count:
        names = [name for name, value in samples[0].items() if value.ndim]
        first = str(random.choice(names[-4:] if random.random() < 0.7 else names))
        options = list(recipes(random, samples[0][first].ndim))
        kind, arity, fixed, attributes = options[random.integers(len(options))]
        operands = [str(name) for name in random.permutation([first, *random.choice(names, arity - 1)])]
        name = f"n{len(nodes)}"
        own = {f"{name}_{index}": np.array(value, "i8") for index, value in enumerate(fixed)}
        node = helper.make_node(kind, [*operands, *own], [name], **attributes)
        alone = model_of([node], [declare(x, "f4", None) for x in set(operands)], [declare(name, "f4", None)], 18, own)
        try:
            results = [run_onnxruntime(alone, {x: sample[x] for x in operands})[0] for sample in samples]
        except Exception:
            continue
        if all(0 < result.size < 20_000 and result.ndim < 6 and abs(result).max() < 100 for result in results):
            nodes.append(node)
            constants |= own
            for sample, result in zip(samples, results, strict=True):
                sample[name] = result
    unread = [node.output[0] for node in nodes if not any(node.output[0] in other.input for other in nodes)]
    inputs = [declare(name, "f4", shape) for name, shape in INPUTS.items()]
    model = model_of(nodes, inputs, [declare(name, "f4", None) for name in unread], 18, constants)
    return model, [({name: sample[name] for name in INPUTS}, [sample[name] for name in unread]) for sample in samples]


@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(120)]
)
def test_random_graph(seed):
    model, samples = random_graph(seed)
    compiled = onnx_prism.compile(model)
    for feeds, expected in samples:
        assert_same_outputs(compiled.run(feeds), expected, rtol=1e-4, atol=1e-4)
