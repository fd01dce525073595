"""Gradients of random graphs with dynamic sizes: against differences, and the same on each runtime."""

import numpy as np
import pytest
from onnx import helper

import onnx_prism
from support import assert_close, declare, run_onnxruntime, slow_unless
from support.random_graphs import INPUTS, RandomGraph


def with_one_output(graph):
    """The sum of the sines of all its outputs."""
    model = graph.model()
    names = [info.name for info in model.graph.output]
    for name in names:
        model.graph.node.append(helper.make_node("Sin", [name], [f"{name}_sine"]))
        model.graph.node.append(helper.make_node("ReduceSum", [f"{name}_sine"], [f"{name}_sum"], keepdims=0))
    model.graph.node.append(helper.make_node("Sum", [f"{name}_sum" for name in names], ["total"]))
    del model.graph.output[:]
    model.graph.output.append(declare("total", "f4", []))
    return model


@pytest.mark.parametrize("seed", slow_unless(range(4), range(60)))
def test_against_differences(seed):
    graph = RandomGraph(seed, 14)
    model = with_one_output(graph)
    step = onnx_prism.grad(model, wrt="*")
    for sample in graph.samples:
        feeds = {name: sample[name] for name in INPUTS}
        names = list(onnx_prism.check_grad(model, feeds))  # raises if one is off
        assert [x.shape for x in run_onnxruntime(step, feeds)[1:]] == [feeds[name].shape for name in names]


@pytest.mark.parametrize("seed", slow_unless([0], range(40)))
def test_compiled(seed):
    graph = RandomGraph(seed, 14)
    step = onnx_prism.grad(with_one_output(graph), wrt="*")
    compiled = onnx_prism.compile(step)
    for sample in graph.samples:
        feeds = {name: sample[name] for name in INPUTS}
        for actual, expected in zip(compiled.run(feeds), run_onnxruntime(step, feeds), strict=True):
            assert_close(actual, expected, rtol=1e-3, atol=1e-4 * max(np.abs(expected).max(), 1))
