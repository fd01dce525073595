"""Rewrite the generated end of the target file `onnxruntime.toml`, from the installed onnxruntime's CPU kernels."""

import itertools
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from onnxruntime.capi import _pybind_state as onnxruntime

from prism_passes.dialect import operators
from prism_passes.targets.conditions import ELEMENT_TYPES

FILE = Path(__file__).resolve().parents[1] / "passes/prism_passes/targets/shipped/onnxruntime.toml"
MARKER = "# tools/onnxruntime_target.py writes everything below this line.\n"
OPSETS = range(7, operators.NEWEST_OPSET + 1)
DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
INTERNAL = ("MemcpyFromHost", "MemcpyToHost", "SampleOp")
SCHEMA_NAMES = {"float32": "float", "float64": "double"}
NAMES = {f"tensor({SCHEMA_NAMES.get(name, name)})": name for name in ELEMENT_TYPES}

Signature: TypeAlias = dict[str, frozenset[str]]
"""The element types that a kernel takes, for one parameter of each type variable."""


def signatures(kernels: Sequence[Any], schema: Any, *, by_position: bool) -> list[Signature]:
    found = []
    for kernel in kernels:
        first, last = kernel.version_range
        # An open range serves only the schema that it starts at.
        if first == schema.since_version or first < schema.since_version <= last < 2**31 - 1:
            taken = {name: {NAMES[t] for t in given if t in NAMES} for name, given in kernel.type_constraints.items()}
            signature = {}
            for name, variable, allowed in variables(schema, by_position=by_position):
                kinds = taken.get(variable, allowed)
                # A float16 node without a kernel runs in float32, between casts.
                signature[name] = frozenset((kinds | ({"float16"} if "float32" in kinds else set())) & allowed)
            found.append(signature)
    return merged([signature for signature in found if all(signature.values())])


def variables(schema: Any, *, by_position: bool) -> Iterator[tuple[str, str, set[str]]]:
    """For each type variable that leaves a choice: the first parameter that has it, its name, and its types."""
    if any(name not in NAMES for constraint in schema.type_constraints for name in constraint.allowed_type_strs):
        return  # conditions do not see sequences, maps and optionals
    choices = {c.type_param_str: {NAMES[t] for t in c.allowed_type_strs if t in NAMES} for c in schema.type_constraints}
    named = [(f"input{index}" if by_position else p.name, p) for index, p in enumerate(schema.inputs)]
    for name, parameter in named + ([] if by_position else [(p.name, p) for p in schema.outputs]):
        variable = getattr(parameter, "type_str", None) or parameter.typeStr
        if len(allowed := choices.pop(variable, set())) > 1:
            yield name, variable, allowed


def merged(found: list[Signature]) -> list[Signature]:
    for first, second in itertools.permutations(found, 2):
        if sum(first[name] != second[name] for name in first) < 2 or all(first[n] <= second[n] for n in first):
            rest = [signature for signature in found if signature is not first and signature is not second]
            return merged([{name: first[name] | second[name] for name in first}, *rest])
    return found


def types_condition(signature: Signature, schema: Any, *, by_position: bool) -> str:
    allowed = {name: kinds for name, _, kinds in variables(schema, by_position=by_position)}
    limited = {name: kinds for name, kinds in signature.items() if kinds != allowed[name]}
    data = [name for name in signature if not allowed[name] <= {"int32", "int64"}]
    if len(data) == 1 and list(limited) == data and not by_position:
        return toml_list("types", ordered(limited[data[0]]))
    return "".join(toml_list(f"types.{name}", ordered(kinds)) for name, kinds in limited.items())


def conditions(kind: str, domain: str, kernels: Sequence[Any], private: Sequence[Any]) -> Iterator[str]:
    """The text of each entry's conditions."""
    history = operators.history(kind, domain)
    if not history:
        for schema in private:
            for signature in signatures(kernels, schema, by_position=True):
                yield types_condition(signature, schema, by_position=True)
        return
    span = range(1, history[-1].since_version + 1) if domain else OPSETS
    by_opset = {opset: schema for opset in span if (schema := operators.operator(kind, domain, opset).schema)}
    opsets = list(by_opset)
    # From the newest opset down, an entry also serves each older one for which it says the same.
    runs: list[tuple[list[Signature], list[int]]] = []
    for opset in reversed(opsets):
        own = signatures(kernels, by_opset[opset], by_position=False)
        if runs and same_within(runs[-1][0], own, by_opset[opset]):
            runs[-1][1].append(opset)
        else:
            runs.append((own, [opset]))
    for found, run in runs:
        bounds = f"{run[-1] if run[-1] > opsets[0] else ''}..{run[0] if run[0] < opsets[-1] else ''}"
        for signature in found:
            text = types_condition(signature, by_opset[run[0]], by_position=False)
            yield text if bounds == ".." else f'opsets = "{bounds}"\n{text}'


def same_within(newer: list[Signature], own: list[Signature], schema: Any) -> bool:
    allowed = {name: kinds for name, _, kinds in variables(schema, by_position=False)}

    def combinations(found: list[Signature]) -> set[tuple[str, ...]]:
        choices = ([signature.get(name, kinds) & kinds for name, kinds in allowed.items()] for signature in found)
        return {combination for choice in choices for combination in itertools.product(*choice)}

    return combinations(newer) == combinations(own)


def ordered(kinds: Iterable[str]) -> list[str]:
    return [name for name in ELEMENT_TYPES if name in kinds]


def toml_list(key: str, words: Sequence[str]) -> str:
    if len(line := f"{key} = {json.dumps(words)}") <= 120:
        return line + "\n"
    lines = textwrap.wrap(" ".join(f'"{word}",' for word in words), 116)
    return f"{key} = [\n" + "".join(f"    {line}\n" for line in lines) + "]\n"


def generated() -> str:
    kernels, private, entries = defaultdict(list), defaultdict(list), defaultdict(list)
    for kernel in onnxruntime.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and kernel.domain in DOMAINS and kernel.op_name not in INTERNAL:
            kernels[kernel.domain, kernel.op_name].append(kernel)
    for schema in onnxruntime.get_all_operator_schema():
        if not schema.deprecated:
            private[schema.domain, schema.name].append(schema)
    for (domain, kind), own in sorted(kernels.items()):
        name = f"{domain or 'ai.onnx'}.{kind}" if domain or not operators.history(kind) else kind
        for text in dict.fromkeys(conditions(kind, domain, own, private[domain, kind])):
            entries[text].append(name)
    return "".join(f"\n[[accept]]\n{toml_list('operators', names)}{text}" for text, names in entries.items())


if __name__ == "__main__":
    FILE.write_text(FILE.read_text().partition(MARKER)[0] + MARKER + generated())
