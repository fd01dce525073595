"""From calls that failed and calls that passed to the entries of a target file."""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from prism_passes.rewrite.call import Call
from prism_passes.targets.traits import Trait, as_table, can_join, traits_of

_MOST_CONDITIONS = 3
_LUCK = 3
_ALTERNATIVES = ("types",), ("ranks",), ("opsets",), ("unless", "constant")
"""Under these keys, a longer list covers more."""


@dataclass(frozen=True)
class Entry:
    key: str
    """"refuse", "wrong" or "fallback"."""
    operator: str
    traits: tuple[Trait, ...]
    why: str

    def covers(self, call: Call) -> bool:
        return str(call.operator) == self.operator and all(trait.holds(call) for trait in self.traits)


def narrowest(failed: Sequence[Call], passed: Sequence[Call]) -> tuple[Trait, ...] | None:
    """What the failed calls have in common, and what else sets them apart. None if nothing does."""
    shared = [trait for trait in traits_of(failed[0]) if all(map(trait.holds, failed[1:]))]
    chosen: list[Trait] = []
    for trait in shared:
        chosen += [trait] if trait.is_basic and all(can_join(trait, each) for each in chosen) else []
    for offered in [trait for trait in shared if not trait.is_particular], shared:
        chosen += _separating(chosen, offered, _covered(chosen, passed), failed)
    return None if _covered(chosen, passed) else tuple(chosen)


def simplest(failed: Call, others: Sequence[Call], passed: Sequence[Call], *, is_silent: bool) -> tuple[Trait, ...]:
    """The fewest conditions that hold for the call and none that passed; of those, for most `others` that failed.

    A wrong result may depend on the values, so one call that passed among several that failed is taken for luck.
    """
    twins = [
        x
        for x in others
        if (x.serialized_attributes, x.operands[:1]) == (failed.serialized_attributes, failed.operands[:1])
    ]
    is_of_any_opset = len({x.operator.opset for x in twins}) > 1
    offered = [x for x in traits_of(failed) if not x.is_particular and not (is_of_any_opset and x.path == ("opsets",))]
    bad, good = ({x: frozenset(filter(x.holds, calls)) for x in offered} for calls in (others, passed))

    def counts(traits: Sequence[Trait]) -> tuple[int, int]:
        covered = frozenset(others).intersection(*map(bad.__getitem__, traits))
        return len(covered), len(frozenset(passed).intersection(*map(good.__getitem__, traits)))

    tried: dict[tuple[Trait, ...], tuple[int, int]] = {}
    for size in range(_MOST_CONDITIONS + 1):
        sets = (
            x
            for x in itertools.combinations(offered, size)
            if all(itertools.starmap(can_join, itertools.combinations(x, 2)))
        )
        tried |= {traits: counts(traits) for traits in sets}
        if enough := [x for x, (bad_count, good_count) in tried.items() if _LUCK * good_count <= bad_count * is_silent]:
            return max(enough, key=lambda traits: tried[traits][0] - tried[traits][1])
    return max(tried, key=lambda traits: (tried[traits][0] * is_silent - tried[traits][1], -len(traits)))


def _covered(traits: Sequence[Trait], calls: Iterable[Call]) -> list[Call]:
    return [call for call in calls if all(trait.holds(call) for trait in traits)]


def _separating(
    given: Sequence[Trait], offered: Sequence[Trait], passed: Sequence[Call], failed: Sequence[Call]
) -> list[Trait]:
    chosen: list[Trait] = []

    def merit(trait: Trait) -> tuple[int, int]:
        return len(passed) - len(_covered([trait], passed)), len(_covered([trait], failed))

    while usable := [x for x in offered if all(can_join(x, each) for each in (*given, *chosen)) and merit(x)[0]]:
        chosen.append(best := max(usable, key=merit))
        passed, failed = _covered([best], passed), _covered([best], failed)
    return chosen


def as_tables(entries: Collection[Entry]) -> list[tuple[str, dict[str, Any]]]:
    """Entries of one condition are merged by its value, and then entries with equal conditions by operator."""
    by_condition: dict[object, list[Entry]] = {}
    for entry in entries:
        is_mergeable = len(entry.traits) == 1 and any(entry.traits[0].path[: len(x)] == x for x in _ALTERNATIVES)
        condition = entry.traits[0].path if is_mergeable else entry.traits
        by_condition.setdefault((entry.key, entry.operator, condition), []).append(entry)
    tables: dict[tuple[str, str], tuple[dict[str, Any], list[Entry]]] = {}
    for first, *others in by_condition.values():
        table = as_table(
            [_either([each.traits[0] for each in (first, *others)])] if others and first.traits else first.traits
        )
        if list(table.get("ranks", {})) == ["input0"]:
            table["ranks"] = table["ranks"]["input0"]
        tables.setdefault((first.key, json.dumps(table, sort_keys=True)), (table, []))[1].append(first)
    return [
        (key, {"operators": sorted({each.operator for each in group}), **table, "why": _reason(group)})
        for (key, _), (table, group) in sorted(tables.items(), key=lambda item: (item[0][0], len(item[1][0]), item[0]))
    ]


def _either(traits: Sequence[Trait]) -> Trait:
    values = {x for trait in traits for x in (trait.value if isinstance(trait.value, list) else [trait.value])}
    return Trait(traits[0].path, json.dumps(sorted(values, key=str)))


def _reason(group: Sequence[Entry]) -> str:
    return group[0].why if len({each.why for each in group}) == 1 else f"for {group[0].operator}, {group[0].why}"
