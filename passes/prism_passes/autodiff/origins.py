"""What exporters leave of a module: the layer that a node is from, and the parameter that an initializer is."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.dialect import operators
from prism_passes.dialect.annotations import PADDING_IDX, SCALE_GRAD_BY_FREQ, annotation
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import FLOATS, Array

Read = tuple[Node, int]
"""A node, and the position of an operand."""

SCOPES = "pkg.torch.onnx.name_scopes"
_MADE_UP = re.compile(r"(onnx::\w+_|val_)?\d+")
_VIEWS = ("Cast", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_RECURRENT = ("GRU", "LSTM", "RNN")


def is_made_up(name: str) -> bool:
    """By an exporter, for a constant or for a parameter that it has transposed or reshaped."""
    return bool(_MADE_UP.fullmatch(name))


def reads(program: Program, value: Value) -> list[Read]:
    users = dict.fromkeys(program.users(value))
    return [(node, index) for node in users for index, operand in enumerate(node.operands) if operand == value]


def final_reads(program: Program, value: Value, views: tuple[str, ...] = _VIEWS) -> Iterator[Read]:
    """Those of the value, and of what only presents it in another way."""
    for node, index in reads(program, value):
        if index == 0 and node.is_a(*views):
            yield from (read for result in node.results for read in final_reads(program, result, views))
        else:
            yield node, index


def layer_of(node: Node) -> str | None:
    """As PyTorch names it: "encoder.layer.0" for the node "/encoder/layer.0/MatMul"."""
    if scopes := annotation(node, SCOPES):
        return str(["", *re.findall(r"'([^']*)'", scopes)[:-1]][-1])
    if "/" in node.name:
        # After the layer come its operator, and those that a rule has put in that one's place.
        steps = node.name.strip("/").split("/")[:-1]
        while steps and re.sub(r"_\d+$", "", steps[-1]) in operators.standard_domains():
            steps.pop()
        # The step "layer.0" repeats a step "layer" before it.
        return ".".join(a for a, b in itertools.pairwise([*steps, ""]) if not b.startswith(f"{a}."))
    return node.name if "." in node.name else _layer_of_bias(node)


def _layer_of_bias(product: Node) -> str | None:
    program = product.program
    sums = [user for user in program.users(product.results[0]) if user.is_a("Add")] if product.is_a("MatMul") else []
    names = (program.names.get(value, "") for node in (product, *sums) for value in node.operands)
    return next((name.rpartition(".")[0] for name in names if name.endswith("bias") and "." in name), None)


def aliases(program: Program, name: str, weight: Value) -> set[str]:
    """Each layer that uses the weight, and the name that the weight would have there."""
    found = set()
    for node, index in (*reads(program, weight), *final_reads(program, weight)):
        if node.is_a(*_VIEWS) and is_made_up(name):  # only its reader shows whether it is a bias
            continue
        if layer := layer_of(node):
            is_bias = node.is_a("Add") or index == (3 if node.is_a(*_RECURRENT) else 2)
            own = ("bias" if is_bias else "weight") if is_made_up(name) else name.rpartition(".")[2]
            found |= {layer, f"{layer}.{own}"}
        if "/" in node.name:  # also for a layer that has the name of an operator
            found |= {node.name, node.name.strip("/").replace("/", ".")}
    return found


def traced_parameters(program: Program) -> dict[Read, str]:
    """For an export through torch.export: "p_NAME" for a parameter, "b_NAME" for a buffer, and "" for a constant.

    Each node quotes the call that it is from, whose arguments are in the order of the initializers that it reads.
    """
    calls, found = defaultdict[str, list[Read]](list), dict[Read, str]()
    nodes = program.main.body.nodes()
    types = {node.results[0]: program.tensor_type(node.results[0]) for node in nodes if node.is_initializer}
    floats = {value: tensor.rank for value, tensor in types.items() if tensor and tensor.dtype in FLOATS}
    named = set(parameter_names(program).values())
    stored = {value for value, rank in floats.items() if rank or program.names.get(value) in named}
    for node in filter({user for value in stored for user in program.users(value)}.__contains__, nodes):
        if call := annotation(node, CALL):
            calls[call] += [(node, index) for index, value in enumerate(node.operands) if value in stored]
    for call, all_reads in calls.items():
        names = re.findall(r"%([pb]_\w+)", call.partition("args =")[2])
        constants = [read for read in all_reads if _is_filler(*read, call, bool(names))]
        rest = [read for read in all_reads if read not in constants]
        if len(rest) > len(names):  # some are numbers that only equal a scalar parameter
            rest = [(node, index) for node, index in rest if floats[node.operands[index]]]
        found |= dict.fromkeys(constants, "")
        if len(rest) == len(names) or all(name.startswith("p_") for name in names):
            found |= zip(rest, names, strict=False)
    for scalar in {node.operands[index] for node, index in found if not floats[node.operands[index]]}:
        found = dict.fromkeys(reads(program, scalar), "") | found
    return found


def _is_filler(node: Node, index: int, call: str, has_parameters: bool) -> bool:
    """Whether the exporter has made the operand up, for a call that has no such tensor."""
    is_nameless = is_made_up(node.program.names.get(node.operands[index], ""))
    if node.is_a(*_RECURRENT):
        return index > 3 and is_nameless
    if "scaled_dot_product_attention" in call.partition("args =")[0]:  # its mask, or its scale
        return is_nameless and not has_parameters and not node.is_a("MatMul")
    if node.is_a("InstanceNormalization") and "group_norm" in call:
        return True
    return index > 0 and not has_parameters and "None" in call and node.operator.kind.endswith("Normalization")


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
