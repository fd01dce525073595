"""Naming the node that a difference starts at, and the rules that rewrote it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from onnx import NodeProto

from onnx_prism.verification.comparison import Tolerance, compare
from onnx_prism.verification.counterparts import Counterparts
from onnx_prism.verification.divergence import Divergence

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
        titles = dict.fromkeys(_describe(before.producers[name]) for name in reversed(unseen))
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
    return [f"it is unchanged, and magnifies earlier errors such as {error:.3g} at the rewritten {_describe(node)}{by}"]


def _changed_attributes(old: NodeProto, new: NodeProto) -> list[str]:
    if (old.domain, old.op_type) != (new.domain, new.op_type):
        return []
    before, after = ({each.name: each for each in node.attribute if not each.HasField("g")} for node in (old, new))
    return [f"its attribute '{name}' differs" for name in before | after if before.get(name) != after.get(name)]


def _constant_differs(pair: Counterparts, name: str) -> bool:
    sides = pair.before, pair.after
    arrays = [side.model.array(side.constants[name]) for side in sides if name in side.constants]
    return len(arrays) == 2 and compare(arrays[0], arrays[1], Tolerance(0, 0)).problem is not None


def _describe(node: NodeProto) -> str:
    return _title(node.name, node.op_type, next(filter(None, node.output), ""))


def _title(name: str, operator: str, value: str) -> str:
    return f"node '{name}' ({operator})" if name else f"the {operator} node that computes '{value}'"


def _some(items: Iterable[str], separator: str) -> str:
    listed = list(items)
    if (hidden := len(listed) - _MOST_LISTED) > 0:
        listed[_MOST_LISTED:] = [f"and {hidden} more"]
    return separator.join(listed)
