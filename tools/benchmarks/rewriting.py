"""The time that `decompose` takes on large graphs, from ModelProto to ModelProto, against onnxscript's rewriter."""

import gc
import time
from collections import Counter
from collections.abc import Callable

import onnx_ir
from onnx import ModelProto, TensorProto, helper
from onnxscript.rewriter import pattern, rewrite

import onnx_prism

NODES, MANY_NODES = 20_000, 200_000
OURS, OURS_ON_MANY = "onnx-prism", "onnx-prism, 200,000 nodes"
PEER, PEER_WITHOUT_CLEAN_UP = "onnxscript", "onnxscript, without its clean-up passes"
_ROUNDS = 3


def chain(node_count: int) -> ModelProto:
    """Residual blocks of five nodes, of which one is a HardSwish."""
    nodes = []
    for block in range(node_count // 5):
        x, a, b, c, d, y = f"x{block}", *(f"{letter}{block}" for letter in "abcd"), f"x{block + 1}"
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


def measure() -> dict[str, float]:
    """Seconds of CPU time by contender: the best of some interleaved rounds."""
    contenders = {OURS: with_prism, PEER: with_onnxscript, PEER_WITHOUT_CLEAN_UP: with_onnxscripts_rule_alone}
    model = chain(NODES)
    runs = {name: (contender, model) for name, contender in contenders.items()}
    runs[OURS_ON_MANY] = with_prism, chain(MANY_NODES)
    rounds = [{name: _timed(*run) for name, run in runs.items()} for _ in range(_ROUNDS)]
    return {name: min(seconds[name] for seconds in rounds) for name in runs}


if __name__ == "__main__":
    for contender, seconds in measure().items():
        print(f"{contender}: {seconds:.2f} s")
