"""Random graphs with dynamic sizes, compiled and compared with onnxruntime. These find what IREE fuses wrongly."""

import pytest

import onnx_prism
from support import assert_same_outputs
from support.random_graphs import INPUTS, RandomGraph


@pytest.mark.parametrize(
    "seed", [seed if seed in (0, 3) else pytest.param(seed, marks=pytest.mark.slow) for seed in range(120)]
)
def test_random_graph(seed):
    graph = RandomGraph(seed)
    compiled = onnx_prism.compile(graph.model())
    for sample in graph.samples:
        outputs = compiled.run({name: sample[name] for name in INPUTS})
        assert_same_outputs(outputs, [sample[name] for name in compiled.output_names], rtol=1e-4, atol=1e-4)
