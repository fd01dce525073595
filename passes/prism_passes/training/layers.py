"""What exporters leave of a module's structure: the layer that a node is from, and the parameter that it reads."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from prism_passes.dialect import operators
from prism_passes.dialect.annotations import annotation
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOATS
from prism_passes.training.origins import CALL, parameter_names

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
