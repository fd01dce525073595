"""Finding the node at which the values of two models part, and the rules that rewrote it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx import NodeProto

from onnx_prism.io.importer import read_by
from onnx_prism.io.model import Model
from onnx_prism.verification.comparison import Difference, Tolerance, compare
from onnx_prism.verification.counterparts import Counterparts, Dataflow
from onnx_prism.verification.oracles.evaluators import Feeds, Outputs

Evaluate: TypeAlias = Callable[[Model, Feeds], Outputs]

# Bounds the memory that a run holds, and the time that a module takes to compile.
_MOST_VALUES_IN_A_RUN = 200
# Rounding errors pile up to a few times the tolerance, above all in half precision. A fault goes far past it.
_EXCESS_BEYOND_ROUNDING = 8


@dataclass(frozen=True)
class Divergence:
    value: str
    compared: Mapping[str, Difference]
    added: Mapping[str, float]
    """For it and the compared values behind it, how much the node adds to the excess of its inputs."""


def find_divergence(
    pair: Counterparts, outputs: Sequence[str], feeds: Feeds, tolerance: Tolerance, runtimes: Sequence[Evaluate]
) -> Divergence | None:
    """Walk back from the outputs that differ. A difference that vanishes again before them is not the cause.

    None if the outputs agree once inner values are outputs too. Raises if the models then do not run.
    """
    compared: dict[str, Difference] = {}

    def suspects_behind(values: Sequence[str]) -> list[str]:
        behind = pair.before.behind(values, lambda name: name in compared and not compared[name].problem)
        return [name for name in behind if name in pair.names]

    suspects = suspects_behind(outputs)
    while untried := [name for name in suspects if name not in compared]:
        names = untried[:: -math.ceil(len(untried) / _MOST_VALUES_IN_A_RUN)]
        expected = values_of(pair.before.model, names, feeds, runtimes[0])
        actual = values_of(pair.after.model, [pair.names[name] for name in names], feeds, runtimes[1])
        compared |= {name: compare(expected[name], actual[pair.names[name]], tolerance.of(name)) for name in names}
        tried = [name for name in suspects_behind(outputs) if name in compared]
        outputs = [name for name in tried if compared[name].excess > _EXCESS_BEYOND_ROUNDING][:1] or outputs
        suspects = suspects_behind(outputs)
    if not suspects:
        return None
    added = _added_excess(pair.before, outputs, compared)
    return Divergence(max(suspects, key=added.__getitem__), compared, added)


def _added_excess(graph: Dataflow, values: Sequence[str], compared: Mapping[str, Difference]) -> dict[str, float]:
    excess, added = dict[str, float](), {}
    for name in graph.behind(values):
        excess[name] = inherited = max((excess.get(each, 0) for each in read_by(graph.producers[name])), default=0)
        if name in compared:
            excess[name] = compared[name].excess
            added[name] = excess[name] - inherited if excess[name] > inherited else 0
    return added


def values_of(model: Model, names: Sequence[str], feeds: Feeds, evaluate: Evaluate) -> Outputs:
    probe = model.copy()
    declared = {info.name for info in probe.proto.graph.output}
    for name in dict.fromkeys(names):
        if name not in declared:
            probe.proto.graph.output.add(name=name)
    return evaluate(probe, feeds)


_MOST_LISTED = 6


@dataclass(frozen=True)
class Culprit:
    """A node of the original."""

    node: str
    operator: str
    value: str
    problem: str
    rules: list[str] = field(default_factory=list)
    replaced_by: dict[str, int] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        notes = [f"the values first part at {_title(self.node, self.operator, self.value)}: {self.problem}"]
        if self.rules:
            notes.append(f"the rules applied to it: {', '.join(self.rules)}")
        if self.replaced_by:
            notes.append(f"it became {', '.join(f'{count} {kind}' for kind, count in self.replaced_by.items())}")
        return notes + self.remarks


def blame(pair: Counterparts, divergence: Divergence) -> Culprit:
    value, before = divergence.value, pair.before
    node = before.producers[value]
    unseen = before.behind(node.input, lambda name: name in pair.names)
    unseen = [name for name in unseen if before.producers[name].op_type != "Constant"]
    remarks = [f"its constant '{name}' differs" for name in node.input if _constant_differs(pair, name)]
    remarks += _changed_attributes(node, pair.after.producers[pair.names[value]])
    if inner := pair.inner_rewrites(value):
        remarks.append(f"rewritten inside it: {_some(map(str, inner), '; ')}")
    if unseen:
        titles = dict.fromkeys(title_of(before.producers[name]) for name in reversed(unseen))
        remarks.append(f"the cause may be in what leads to it and has no counterpart to compare: {_some(titles, ', ')}")
    rules, is_rewritten = pair.rules(value), pair.is_rewritten(value)
    if not (rules or is_rewritten or remarks):
        remarks = _small_error_before(pair, divergence)
    kinds = Counter(new.op_type for new in pair.replacement(value) if new.op_type != "Constant" and is_rewritten)
    if kinds == {node.op_type: 1}:
        kinds.clear()
    return Culprit(node.name, node.op_type, value, str(divergence.compared[value].problem), rules, dict(kinds), remarks)


def blame_for_failure(pair: Counterparts, failure: str) -> Culprit | None:
    """onnxruntime quotes the name of the node that fails, which starts with that of the node it replaces."""
    quoted = [node.name for node in pair.after.nodes if node.name and f"'{node.name}'" in failure]
    stems = {stem for name in quoted for stem in (name, name.rpartition("/")[0])}
    for node in pair.before.nodes:
        if (node.name or node.output[0]) in stems:
            return Culprit(node.name, node.op_type, node.output[0], "it no longer runs", pair.rules(node.output[0]))
    return None


def _small_error_before(pair: Counterparts, divergence: Divergence) -> list[str]:
    """A node such as Floor or ArgMax magnifies an error that was within the tolerance."""
    added = divergence.added
    rewritten = [name for name in pair.before.behind([divergence.value]) if added.get(name) and pair.is_rewritten(name)]
    if not rewritten:
        return []
    value = max(rewritten, key=added.__getitem__)
    node, error = pair.before.producers[value], divergence.compared[value].largest_error
    by = f", by {', '.join(rules)}" if (rules := pair.rules(value)) else ""
    return [f"it is unchanged, and magnifies earlier errors such as {error:.3g} at the rewritten {title_of(node)}{by}"]


def _changed_attributes(old: NodeProto, new: NodeProto) -> list[str]:
    if (old.domain, old.op_type) != (new.domain, new.op_type):
        return []
    before, after = ({each.name: each for each in node.attribute if not each.HasField("g")} for node in (old, new))
    return [f"its attribute '{name}' differs" for name in before | after if before.get(name) != after.get(name)]


def _constant_differs(pair: Counterparts, name: str) -> bool:
    sides = pair.before, pair.after
    arrays = [side.model.array(side.constants[name]) for side in sides if name in side.constants]
    return len(arrays) == 2 and compare(arrays[0], arrays[1], Tolerance(0, 0)).problem is not None


def title_of(node: NodeProto) -> str:
    return _title(node.name, node.op_type, next(filter(None, node.output), ""))


def _title(name: str, operator: str, value: str) -> str:
    return f"node '{name}' ({operator})" if name else f"the {operator} node that computes '{value}'"


def _some(items: Iterable[str], separator: str) -> str:
    listed = list(items)
    if (hidden := len(listed) - _MOST_LISTED) > 0:
        listed[_MOST_LISTED:] = [f"and {hidden} more"]
    return separator.join(listed)
