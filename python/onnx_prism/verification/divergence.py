"""Finding the node at which the values of two models part."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx_prism.model import Model
from onnx_prism.ordering import read_by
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
