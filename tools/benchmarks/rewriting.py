"""The time that `decompose` takes on large graphs, from ModelProto to ModelProto, against onnxscript's rewriter."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator

import onnx_ir
from benchmarks.timing import Comparison
from onnx import ModelProto, TensorProto, helper
from onnxscript.rewriter import pattern, rewrite

import onnx_prism

NODES, MANY_NODES = 20_000, 200_000
_MOST_ROUNDS = 3


def chain(node_count: int) -> ModelProto:
    """Residual blocks of five nodes, of which one is a HardSwish."""
    nodes = []
    for block in range(node_count // 5):
        x, y = f"x{block}", f"x{block + 1}"
        a, b, c, d = (f"{letter}{block}" for letter in "abcd")
        steps = ("Mul", [x, "w"], a), ("Relu", [a], b), ("HardSwish", [b], c), ("Tanh", [c], d), ("Add", [d, x], y)
        nodes += [helper.make_node(kind, inputs, [output], f"{kind}{block}") for kind, inputs, output in steps]
    x, w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 64]) for name in ("x0", "w", y))
    graph = helper.make_graph(nodes, "chain", [x, w], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def with_prism(model: ModelProto) -> ModelProto:
    return onnx_prism.decompose(model, ops=["HardSwish"])


def _rule() -> pattern.RewriteRule:
    return pattern.RewriteRule(
        lambda op, x: op.HardSwish(x), lambda op, x: op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    )


def with_onnxscript(model: ModelProto) -> ModelProto:
    return rewrite(model, [_rule()])


def with_onnxscripts_rule_alone(model: ModelProto) -> ModelProto:
    graph = onnx_ir.serde.deserialize_model(model)
    pattern.RewriteRuleSet([_rule()]).apply_to_model(graph)
    return onnx_ir.serde.serialize_model(graph)


def _timed(contender: Callable[[ModelProto], ModelProto], model: ModelProto) -> float:
    gc.collect()
    start = time.process_time()
    result = contender(model)
    seconds = time.process_time() - start
    kinds, blocks = Counter(node.op_type for node in result.graph.node), len(model.graph.node) // 5
    if kinds != Counter(Mul=2 * blocks, Relu=blocks, HardSigmoid=blocks, Tanh=blocks, Add=blocks):
        raise AssertionError(f"{contender.__name__} made another rewrite: {kinds}")
    return seconds


def decompose(rounds: int) -> Iterator[Comparison]:
    """In processor time: the best of some interleaved rounds."""
    model = chain(NODES)
    runs = [(with_prism, model), (with_onnxscript, model), (with_onnxscripts_rule_alone, model)]
    runs.append((with_prism, chain(MANY_NODES)))
    seconds = [[_timed(*run) for run in runs] for _ in range(min(rounds, _MOST_ROUNDS))]
    ours, rewriter, rule_alone, ours_on_many = map(min, zip(*seconds, strict=True))
    yield Comparison("peers", f"`decompose`, {NODES:,} nodes", ours, "onnxscript's rewriter", rewriter, "s")
    yield Comparison("peers", "the same, peer without its clean-up", ours, "onnxscript's rule alone", rule_alone, "s")
    yield Comparison("growth", f"`decompose`, {MANY_NODES:,} nodes", ours_on_many, f"{NODES:,} nodes", ours, "s")
