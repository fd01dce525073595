"""Nodes that a file lists out of order."""

import random

import onnx

import onnx_prism
from support import MODELS, parse, run_onnxruntime
from support.exports import assert_same_loss, recorded, recorded_feeds


def test_nodes_out_of_order_are_sorted():
    model = onnx.load(MODELS / "gpt2_dynamo.onnx")
    nodes = random.Random(0).sample(list(model.graph.node), len(model.graph.node))
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output, model.graph.initializer)
    )
    onnx.checker.check_model(result := onnx_prism.decompose(model))
    (loss,) = run_onnxruntime(result, recorded_feeds("gpt2_dynamo"))
    assert_same_loss(loss, recorded("gpt2_dynamo")["loss"])


def test_sorting_reaches_subgraphs_and_functions_and_moves_only_what_it_must():
    model = parse("""g (float[2,3] x, bool c) => (float[2,3] a) {
        u = Sin(x)
        a = If(c) <then_branch = t () => (float[2,3] r) { r = Neg(s) s = Abs(y) },
                   else_branch = e () => (float[2,3] q) { q = Exp(x) }>
        v = Cos(x) y = local.F(x) }
        <domain: "local", opset_import: ["": 18]> F (i) => (o) { o = Neg(h) h = Relu(i) }""")
    onnx.checker.check_model(result := onnx_prism.decompose(model))
    assert [node.op_type for node in result.graph.node] == ["Sin", "F", "If", "Cos"]


def test_sorting_a_long_chain_meets_no_recursion_limit():
    steps = [f"x{index + 1} = Neg(x{index})" for index in range(3000)]
    ordered, backwards = (parse(f"g (float x0) => (float x3000) {{ {' '.join(x)} }}") for x in (steps, steps[::-1]))
    assert onnx_prism.decompose(backwards) == ordered
