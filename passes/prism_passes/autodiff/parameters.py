"""Choosing what to differentiate by."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping

from prism_passes.autodiff import origins
from prism_passes.autodiff.emission import named_values
from prism_passes.autodiff.origins import aliases, final_reads, is_made_up, traced_parameters
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.operators import LOSSES
from prism_passes.dialect.program import Node, Program, Value, Weight
from prism_passes.dialect.types import FLOATS, TensorType
from prism_passes.errors import ModelError, UsageError, suggestion

_SETTINGS = {
    "BatchNormalization": (3, 4),
    **dict.fromkeys(("Resize", "Upsample"), (1, 2)),
    **dict.fromkeys(LOSSES, (2,)),
}
"""At these positions, the inputs are running statistics, scales and class weights."""
_QUANTIZATION_STEPS = {
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), (1,)),
    **dict.fromkeys(("MatMulIntegerToFloat", "MatMulNBits"), (2, 3)),
    "DynamicQuantizeMatMul": (2,),
    "GatherBlockQuantized": (2,),
    "QAttention": (3, 4),
}


def initializers(program: Program) -> dict[str, Value]:
    """An input with a default value is one too."""
    body = program.main.body
    defaults = {tensor.name for tensor in body.source.initializer} if body.source else set()
    values = [value for value in body.arguments if program.names[value] in defaults]
    values += [node.results[0] for node in body.walk() if node.is_initializer]
    return {program.names[value]: value for value in values if value in program.names}


def float_type(program: Program, value: Value) -> TensorType | None:
    return tensor if (tensor := program.tensor_type(value)) and tensor.dtype in FLOATS else None


def sources(program: Program) -> dict[str, Value]:
    """The float inputs and initializers."""
    values = {program.names[value]: value for value in program.main.body.arguments} | initializers(program)
    return {name: value for name, value in values.items() if float_type(program, value)}


def _is_quantization_step(node: Node, index: int) -> bool:
    if node.is_a("Mul"):  # the steps of a weight, times that of an input
        other = node.program.producer(node.operands[1 - index])
        return other is not None and other.is_a("DynamicQuantizeLinear")
    return node.operator.kind.startswith("QLinear") or index in _QUANTIZATION_STEPS.get(node.operator.kind, ())


def settings(program: Program, *, as_stored: bool = False) -> set[str]:
    """The sources that are no parameters, as is clear from their use or from what the exporter has recorded."""
    traced, folded = ({}, {}) if as_stored else (traced_parameters(program), origins.folded(program))
    constants, outputs = {name for name in folded if not folded[name].parameters}, set(program.main.result_names)

    def is_setting(value: Value) -> bool:
        kind = "constant" if program.names[value] in constants else "parameter"
        return any(_is_quantization_step(*read) for read in final_reads(program, value)) or all(
            index in _SETTINGS.get(node.operator.kind, ()) or traced.get((node, index), kind)[:1] != "p"
            for node, index in final_reads(program, value, ("Cast", "Identity"))
        )

    return {name for name, value in sources(program).items() if name + UPDATED in outputs or is_setting(value)}


def weights(program: Program, *, with_scalars: bool = False, as_stored: bool = False) -> list[str]:
    """A scalar initializer is nearly always a setting, such as an epsilon, unless the export says otherwise."""
    named = set(() if as_stored else origins.parameter_names(program).values())
    types = {name: float_type(program, value) for name, value in initializers(program).items()}
    return [name for name, tensor in types.items() if tensor and (tensor.rank or with_scalars or name in named)]


def hide_contents(program: Program, names: Collection[str]) -> None:
    """Or a pass would fold a small parameter into another constant, where no gradient finds it."""
    for name, value in named_values(program).items():
        node = program.producer(value)
        if name in names and node and (array := node.constant) is not None:
            hidden = Builder(node).weight(Weight(TensorType.of_array(array), array.copy))
            hidden.is_initializer, hidden.source = node.is_initializer, node.source
            node.replace_with(hidden.results)


def matching(
    program: Program,
    patterns: Collection[str],
    option: str,
    trainable: Collection[str],
    also: Iterable[str],
    other_patterns: Collection[str],
) -> dict[str, bool]:
    """Each name that a pattern matches, and whether it was given in full.

    A glob ranges over the sources and `also`. It matches a trainable weight by the layers that use it, too. A name in
    full may be any float value's. `other_patterns` are those of the opposite option.
    """
    if not patterns:
        return {}
    values = named_values(program)
    spellings = {name: {name} for name in (*sources(program), *also)}
    folded = origins.folded(program)
    for name in trainable:
        spellings[name] |= aliases(program, name, values[name])
        spellings[name] |= folded[name].parameters if name in folded else set()
    matches: dict[str, bool] = {}
    for pattern in patterns:
        if pattern in values and option == "--wrt" and not float_type(program, values[pattern]):
            raise UsageError(f"'{pattern}' is {program.described_type(values[pattern])}, which has no gradient")
        found = [pattern] if pattern in values else _matches(pattern, spellings)
        if not found:
            problem = f"{option} '{pattern}' matches no float input or initializer of {program.file}, and no layer"
            raise UsageError(f"{problem}{suggestion(pattern, sorted(set().union(*spellings.values())))}")
        matches |= {name: matches.get(name, False) or name == pattern for name in found}
    if any("." in pattern and pattern.endswith(("*", "weight")) for pattern in patterns - values.keys()):
        decided = {*matches, *(name for pattern in other_patterns for name in _matches(pattern, spellings))}
        for name in trainable:
            is_matrix = len(program.shape(values[name]) or ()) == 2
            if is_matrix and is_made_up(name) and spellings[name] == {name} and name not in decided:
                problem = f"it does not say which layer uses '{name}', so {option} cannot tell whether that is meant"
                glob = re.sub(r"\d+$", "*", name)
                remedy = f"name each such matrix in --frozen or in --wrt, where '{glob}' stands for all"
                raise ModelError.about(program.file, f"{problem}; {remedy}")
    return matches


def _matches(pattern: str, spellings: Mapping[str, Collection[str]]) -> list[str]:
    return [name for name, each in spellings.items() if any(fnmatch.fnmatchcase(x, pattern) for x in each)]
