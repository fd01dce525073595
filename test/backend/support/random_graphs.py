"""Random graphs with dynamic sizes, and the value of each tensor in them."""

import numpy as np
from onnx import helper

from support import declare, model_of, run_onnxruntime

SIZES = [{"A": 2, "B": 3, "C": 5}, {"A": 1, "B": 17, "C": 1}, {"A": 4, "B": 1, "C": 19}]
INPUTS = {"x": ["A", "B", 8], "y": ["B", 8], "z": ["A", "C", 8], "u": ["A", 1, "C"], "v": [8, 6], "w": [8, "A", 4, "B"]}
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


class RandomGraph:
    """Keeps whichever random operators onnxruntime accepts at every size."""

    def __init__(self, seed, node_count=30):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        is_static = seed % 4 == 3
        self.samples = [
            {
                name: self.random.normal(size=[sizes.get(d, d) for d in shape]).astype("f4")
                for name, shape in INPUTS.items()
            }
            for sizes in (SIZES[:1] if is_static else SIZES)
        ]
        self.shapes = {name: self.samples[0][name].shape if is_static else shape for name, shape in INPUTS.items()}
        while len(self.nodes) < node_count:
            self.grow()

    def grow(self):
        random, names = self.random, [name for name, value in self.samples[0].items() if value.ndim]
        first = str(random.choice(names[-4:] if random.random() < 0.6 else names))
        rank = self.samples[0][first].ndim
        if rank > 1 and random.random() < 0.1:  # as in attention, where IREE's fusions are at their boldest
            order = random.permutation(rank).tolist()
            sides = [self.add("Transpose", [first], [], perm=p) for p in (order, [*order[:-2], *order[:-3:-1]])]
            sides = [self.add("Tanh", [side], []) if random.random() < 0.7 else side for side in sides]
            self.add("MatMul", sides, [])
        else:
            options = list(recipes(random, rank))
            kind, arity, fixed, attributes = options[random.integers(len(options))]
            self.add(
                kind, [*map(str, random.permutation([first, *random.choice(names, arity - 1)]))], fixed, **attributes
            )

    def add(self, kind, operands, fixed, **attributes):
        name = f"n{len(self.nodes)}"
        own = {f"{name}_{index}": np.array(value, "i8") for index, value in enumerate(fixed)}
        node = helper.make_node(kind, [*operands, *own], [name], **attributes)
        alone = model_of([node], [declare(x, "f4", None) for x in set(operands)], [declare(name, "f4", None)], 18, own)
        try:
            results = [run_onnxruntime(alone, {x: sample[x] for x in operands})[0] for sample in self.samples]
        except Exception:
            return None
        if not all(0 < result.size < 50_000 and result.ndim < 6 and abs(result).max() < 100 for result in results):
            return None
        self.nodes.append(node)
        self.constants |= own
        for sample, result in zip(self.samples, results, strict=True):
            sample[name] = result
        return name

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        outputs = [declare(node.output[0], "f4", None) for node in self.nodes if node.output[0] not in read]
        inputs = [declare(name, "f4", shape) for name, shape in self.shapes.items()]
        return model_of(self.nodes, inputs, outputs, 18, self.constants)
