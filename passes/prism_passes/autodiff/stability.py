"""Exporters spell PyTorch's stable functions as formulas that overflow, or whose gradients multiply 0 by infinity."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from prism_passes.analysis.propagation import analyze
from prism_passes.autodiff.emission import Emitter
from prism_passes.dialect.annotations import replaced_operator
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import FLOATS, widened
from prism_passes.rewrite import Tensor, op
from prism_passes.rewrite.binding import Binding
from prism_passes.rewrite.rule import Gradient, Gradients
from prism_passes.rules.elementwise.gradients import of_power
from prism_passes.transforms.passes import Pass

_LEAST_LOGARITHM, _LEAST_DIVISOR = -100, 1e-12
"""Those of PyTorch's binary_cross_entropy."""


def softplus(x: Tensor) -> Tensor:
    """Some runtimes' Softplus overflows, so it sees only what is not positive. Its slope at 0 stays 1/2."""
    is_positive = x > 0
    return op.Where(is_positive, x, 0) + op.Softplus(op.Where(is_positive, -x, x))


def _small_sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's own is 0 from -17 down."""
    small = op.Exp(op.Where(x < 0, x, 0))
    return op.Where(x < 0, small / (1 + small), op.Sigmoid(x))


@dataclass(frozen=True)
class Stabilize(Pass[None], name="stabilize"):
    """Take the logarithm of a probability from its logit."""

    def apply(self, program: Program) -> None:
        analyze(program)
        for node in program.main.body.nodes():
            for log in [] if node.erased else logarithms_of(node):
                is_direct = log.operands[0] == node.results[0]
                if len(program.shape(log.results[0]) or ()) != len(program.shape(node.results[0]) or ()):
                    continue
                if node.is_a("Softmax"):
                    _replace(log, log_softmax_for(node))
                elif not _is_clamped(log):
                    formula = (lambda x: -softplus(-x)) if is_direct else (lambda x: -softplus(x))
                    _replace(log, _written(log, formula, node.operands[0]))
                elif is_direct:
                    log.set_operand(0, _written(log, _small_sigmoid, node.operands[0]))


def logarithms_of(node: Node) -> list[Node]:
    """The Log nodes that read a Softmax, a Sigmoid, or one less a Sigmoid."""
    if node.operator.kind not in ("Sigmoid", "Softmax") or node.operator.domain:
        return []
    program, readers = node.program, node.program.users(node.results[0])
    for reader in list(readers) if node.is_a("Sigmoid") else ():
        if reader.is_a("Sub") and _is_number(program, reader.operands[0], 1):
            readers += program.users(reader.results[0])
    return [reader for reader in readers if reader.is_a("Log")]


def log_softmax_for(softmax: Node) -> Value:
    program, attributes = softmax.program, softmax.attributes.values()
    operator, spelling = program.operator("LogSoftmax"), program.spelling(softmax.results[0])
    return Builder(softmax).add(operator, softmax.inputs, [spelling], attributes, name=softmax.name).results[0]


def _written(place: Node, formula: Callable[[Tensor], Tensor], x: Value) -> Value:
    emitter = Emitter(place.program, place)
    return emitter.apply(lambda x: formula(x.cast(widened(x.dtype))).cast(x.dtype), [x], place.name)[0]


def _replace(node: Node, value: Value) -> None:
    node.supersede(value)


def _is_number(program: Program, value: Value, number: float) -> bool:
    while (node := program.producer(value)) and node.is_a("Cast", "CastLike", "Identity"):
        value = node.operands[0]
    array = program.constant(value)
    return array is not None and array.shape in ((), (1,)) and bool(array == number)


def is_relu(node: Node) -> bool:
    """Whether a rule wrote this for one. Any other Max passes on half of the gradient at 0."""
    return node.is_a("Max") and replaced_operator(node) == "Relu" and _is_number(node.program, node.operands[-1], 0)


@dataclass(frozen=True)
class RestoreRelus(Pass[None], name="restore-relus"):
    """Write Relu again where a rewrite has spelled it otherwise, for its gradient at 0."""

    def apply(self, program: Program) -> None:
        if relus := list(filter(is_relu, program.main.body.nodes())):
            analyze(program)
        for node in relus:
            if len(node.operands) == 2 and (tensor := program.tensor_type(node.results[0])) and tensor.dtype in FLOATS:
                relu = Builder(node).add(program.operator("Relu"), node.operands[:1], [str(tensor)], name=node.name)
                _replace(node, relu.results[0])


def _is_clamped(log: Node) -> bool:
    program = log.program
    clamps = [user for user in program.users(log.results[0]) if user.is_a("Clip", "Max")]
    return any(_is_number(program, bound, _LEAST_LOGARITHM) for clamp in clamps for bound in clamp.operands)


def _is_root_of_powers(node: Node) -> bool:
    """Whether it is a standard deviation or a norm, with a sum of squares or of magnitudes under the root."""
    program, between = node.program, ("Cast", "Div", "Mul", "Reshape", "Squeeze")
    total = program.producer(node.operands[0])
    while total and total.is_a(*between):
        total = program.producer(total.operands[0])
    term = program.producer(total.operands[0]) if total and total.is_a("ReduceMean", "ReduceSum") else None
    return bool(term and (term.is_a("Pow") or (term.is_a("Mul") and term.operands[0] == term.operands[1])))


def stable_rule(node: Node, plain: Gradient) -> Gradient:
    """The rule for a node that is a part of one of PyTorch's functions, which has a gradient of its own."""
    if node.is_a("Log") and _is_clamped(node):
        return with_function(plain, _of_clamped_log)
    if node.is_a("Sqrt", "Pow") and _is_root_of_powers(node):
        return with_function(plain, _of_root if node.is_a("Sqrt") else _of_fractional_power)
    return plain


@functools.lru_cache(maxsize=256)
def with_function(plain: Gradient, function: Callable[..., object]) -> Gradient:
    return replace(plain, binding=Binding(function, plain.kind, plain.binding.opsets[0], plain.binding.opsets[-1]))


def _of_clamped_log(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy / op.Max(x, _LEAST_DIVISOR)


def _of_root(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return op.Where(op.Equal(x, 0), 0, 0.5 * dy / y)


def _of_fractional_power(dy: Tensor, y: Tensor, x: Tensor, exponent: Tensor) -> Gradients:
    to_x, to_exponent = of_power(dy, y, x, exponent)
    return op.Where(op.Equal(x, 0) & (exponent.cast(x.dtype).max(keepdims=False) < 1), 0, to_x), to_exponent
