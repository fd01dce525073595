"""onnxruntime as an oracle, with its optimiser off: for a whole model, or for one node. See onnxruntime.toml."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, OperatorSetIdProto, TypeProto, helper, numpy_helper

from onnx_prism.io.importer import import_model
from onnx_prism.io.model import Model, nodes_in
from onnx_prism.onnxruntime_sessions import onnxruntime_session
from onnx_prism.verification.oracles.interpreter import operator_of
from onnx_prism.verification.oracles.single_node import InvalidOperands, SingleNode, Values
from prism_passes.analysis.propagation import analyze
from prism_passes.dialect import operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Refusal, first_line
from prism_passes.rewrite.call import Call
from prism_passes.targets.files import load_target
from prism_passes.targets.target import TargetFile

_OLDEST_OPSET = 7
# The positions of a product's weights, each with its zero point.
_BYTE_PRODUCTS = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "com.microsoft.DynamicQuantizeMatMul"), ((1, 3),)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "com.microsoft.QGemm"), ((3, 5),)),
    "com.microsoft.DynamicQuantizeLSTM": ((1, 9), (2, 11)),
    "com.microsoft.MatMulIntegerToFloat": ((1, 5),),
    "com.microsoft.QAttention": ((1, 7),),
}


def whole_session(model: Model) -> Any:
    """Refuses a model with a node on which it may be unsound."""
    used = {operator_of(node, model) for node in nodes_in(model.proto)}
    if any(map(_saturates, used)):
        raise Refusal("its products of bytes saturate on this processor")
    if any(str(operator) in _target().vetoes for operator in used):
        analyze(program := import_model(model))
        for node in program.walk():
            if str(node.operator) in _target().vetoes:
                _check_sound(Call.of_node(node))
    if any(operator.kind == "MatMulNBits" for operator in used):
        model = model.copy()
        for proto in nodes_in(model.proto):
            _make_exact(proto)
    return onnxruntime_session(model)


class OnOnnxruntime:
    """Keeps a session for each kind of call, so a random node goes on with its stream."""

    def __init__(self) -> None:
        self._sessions: dict[object, Any] = {}

    def __call__(self, node: SingleNode) -> Values:
        if str(node.operator) in _target().vetoes:
            _check_sound(node.call)
        return self.unchecked(_with_unsigned_weights(node) if _saturates(node.operator) else node)

    def in_float32(self, node: SingleNode) -> Values:
        return node.in_float32(self, (types.BFLOAT16, types.FLOAT64))

    def unchecked(self, node: SingleNode) -> Values:
        proto, feeds = node.nameless(), node.feeds
        _make_exact(proto)
        # Its Python interface cannot be fed these. The reference evaluator has the standard's uses of them.
        odd = [name for name, x in feeds.items() if isinstance(x, np.ndarray) and x.dtype.isbuiltin != 1]
        weights = [numpy_helper.from_array(feeds.pop(name), name) for name in odd if not node.operator.schema]
        inputs = [helper.make_value_info(name, _type_of(x, node.operator)) for name, x in feeds.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
        graph = helper.make_graph([proto], "node", inputs, outputs, weights)
        if (session := self._sessions.get(key := (node.operator, graph.SerializeToString()))) is None:
            model = helper.make_model(graph, opset_imports=_oldest_imports(node.operator))
            try:
                session = onnxruntime_session(Model(model, "node"), threads=1)
            except Exception as error:  # onnxruntime has no base class for its errors
                session = first_line(error, 200)
            self._sessions |= {} if weights else {key: session}
        if isinstance(session, str):
            raise Refusal(session)
        try:
            return node.placed(session.run(None, feeds))
        except Exception as error:
            raise InvalidOperands(first_line(error)) from None


@functools.cache
def _target() -> TargetFile:
    return load_target(Path(__file__).with_name("onnxruntime.toml"))


def _check_sound(call: Call) -> None:
    for veto in _target().vetoes[str(call.operator)]:
        if veto.may_apply(call):
            raise Refusal(f"it {veto.objection}")


def _make_exact(node: NodeProto) -> None:
    """Take away its leave to round the activations, which is no part of the operator's meaning."""
    for attribute in node.attribute if node.op_type == "MatMulNBits" else ():
        if attribute.name == "accuracy_level":
            attribute.i = 0


def _saturates(operator: Operator) -> bool:
    return str(operator) in _BYTE_PRODUCTS and processor_saturates()


@functools.cache
def processor_saturates() -> bool:
    """Without VNNI, onnxruntime adds pairs of products of uint8 and int8 in 16 bits."""
    proto = helper.make_node("MatMulInteger", ["a", "b"], ["y"])
    factors = np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    (product,) = OnOnnxruntime().unchecked(SingleNode(operators.operator(proto.op_type, "", 10), proto, factors))
    return bool((product != 255 * 127 * 64).any())


def _with_unsigned_weights(node: SingleNode) -> SingleNode:
    """The same product, by a kernel that does not saturate."""
    positions = _BYTE_PRODUCTS[str(node.operator)]
    shifted: list[Any] = [*node.operands, *[None] * (positions[-1][1] + 1 - len(node.operands))]
    for weight, zero_point in positions:
        if shifted[weight].dtype == np.int8 and shifted[0].dtype != np.int8:
            zero = np.zeros((), np.int8) if shifted[zero_point] is None else shifted[zero_point]
            shifted[weight], shifted[zero_point] = (np.asarray(x.view(np.uint8) ^ 128) for x in (shifted[weight], zero))
    return node.on(shifted)


def _type_of(value: Any, operator: Operator) -> TypeProto:
    """Without sizes, so that one session serves many nodes; but the inference of some private operators needs them."""
    if isinstance(value, list):
        if not value or not isinstance(value[0], np.ndarray):
            raise Refusal("the type of a sequence is not known")
        return helper.make_sequence_type_proto(TensorType(value[0].dtype).to_proto())
    return TensorType(value.dtype, (None,) * value.ndim if operator.schema else value.shape).to_proto()


def _oldest_imports(operator: Operator) -> list[OperatorSetIdProto]:
    """An old build runs an operator that has not changed since."""
    opset = operator.schema.since_version if operator.schema else operator.opset
    if not operator.domain:
        return [helper.make_opsetid("", max(opset, min(operator.opset, _OLDEST_OPSET)))]
    return [helper.make_opsetid("", operators.ROOMY_OPSET), helper.make_opsetid(operator.domain, opset)]
