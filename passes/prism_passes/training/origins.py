"""Where each initializer comes from, as PyTorch's default exporter records it, and putting back what it has lost."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.dialect.annotations import PADDING_IDX, SCALE_GRAD_BY_FREQ, annotation
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array

Loaders = Mapping[str, Callable[[], Array]]

CALL = "pkg.torch.onnx.fx_node"
_SIGNATURE, _FOLDED_FROM = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.onnxscript.optimizer.folded_from"
_REWRITTEN_BY = "pkg.onnxscript.rewriter.rule_name"
_EMBEDDING = re.compile(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (-?\d+)(, True)?")


@dataclass(frozen=True)
class Origin:
    """Of an initializer that the exporter has computed."""

    parameters: frozenset[str]
    """The module's names for those that went into it. Without any, it is a constant."""
    is_repeated: bool


def parameter_names(program: Program) -> dict[str, str]:
    """The module's name for each parameter, by the name that the quoted calls use."""
    return dict(re.findall(r"(?m)^(\w+): PARAMETER target='(.*)'$", _noted(program.main.body.source, _SIGNATURE)))


def folded(program: Program) -> dict[str, Origin]:
    graph, parameters, found = program.main.body.source, set(parameter_names(program).values()), {}
    for info in graph.value_info if graph and parameters else ():
        if steps := re.findall(r"'([^']*)'", _noted(info, _FOLDED_FROM)):
            is_repeated = any(re.fullmatch(r"(expand|repeat)(_\d+)?", step) for step in (info.name, *steps))
            found[info.name] = Origin(frozenset(parameters.intersection(steps)), is_repeated)
    return found


def _noted(holder: Any, key: str) -> str:
    return next((entry.value for entry in holder.metadata_props if entry.key == key), "") if holder else ""


def embedding_option(node: Node, key: str) -> str | None:
    """From our own metadata, or else from the call that the exporter quotes."""
    if (own := annotation(node, key)) is not None or not (call := _EMBEDDING.search(annotation(node, CALL) or "")):
        return own
    return {PADDING_IDX: None if call[1] == "-1" else call[1], SCALE_GRAD_BY_FREQ: call[2] and "1"}[key]


def dropped_bias(node: Node) -> str | None:
    """The exporter drops a bias that is all zeros, as most are before training. This is its name in the call."""
    if not node.is_a("Conv", "ConvTranspose", "Gemm") or len(node.inputs) > 2:
        return None
    if "RemoveOptionalBias" not in (annotation(node, _REWRITTEN_BY) or ""):
        return None
    function, _, arguments = (annotation(node, CALL) or "").partition("args =")
    operands = re.findall(r"%(\w+)", arguments)
    bias = operands[0 if "addmm" in function else 2] if len(operands) > 2 else ""
    return bias if bias.startswith("p_") else None


def restore(program: Program, loaders: Loaders) -> None:
    """Put back the biases that the exporter has dropped, and the parameters that it has repeated."""
    nodes, made = program.main.body.nodes(), dict[str, Value]()
    taken = {*program.names.values(), *program.main.result_names}

    def initializer(name: str, array: Array) -> Value:
        if name not in made:
            node = Builder(program.main.body.nodes(structural=True)[0]).constant(array)
            node.is_initializer, node.origin, made[name] = True, None, node.results[0]
            program.names[made[name]] = unused_name(name, taken)
        return made[name]

    names = parameter_names(program)
    for node in nodes:
        if (bias := dropped_bias(node)) and (tensor := program.tensor_type(node.results[0])) and tensor.size(1):
            zeros = initializer(names.get(bias, bias[2:]), np.zeros(tensor.size(1) or 0, tensor.dtype))
            operands, spelling = [*node.inputs, zeros], program.spelling(node.results[0])
            whole = Builder(node).add(node.operator, operands, [spelling], node.attributes.values(), name=node.name)
            node.replace_with(whole.results)
    for node, name, array, once in _repeated(program, loaders):
        builder = Builder(node)
        operands = [initializer(unused_name(name, set(made)), once), builder.constant(np.array(array.shape)).results[0]]
        node.replace_with(
            builder.add(program.operator("Expand"), operands, [program.spelling(node.results[0])]).results
        )


def _repeated(program: Program, loaders: Loaders) -> Iterator[tuple[Node, str, Array, Array]]:
    """A class token is stored once for each row of the batch. Each comes with its parameter, and with one row of it."""
    origins = folded(program)
    for node in program.main.body.nodes():
        name = program.names.get(node.results[0], "") if node.is_initializer else ""
        if name in loaders and (origin := origins.get(name)) and origin.is_repeated and origin.parameters:
            once = array = loaders[name]()
            for axis in range(array.ndim if np.unique(array).size > 1 else min(array.ndim, 1)):
                if array.size and (once == once.take([0], axis)).all():
                    once = once.take([0], axis)
            if once.shape != array.shape:
                yield node, min(origin.parameters), array, once


def unused_name(wish: str, taken: set[str]) -> str:
    """It is then taken."""
    while wish in taken:
        wish += "_"
    taken.add(wish)
    return wish
