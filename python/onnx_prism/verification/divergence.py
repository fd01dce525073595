"""Finding the node at which the values of two models part."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx import ModelProto

from onnx_prism.model import Model
from onnx_prism.verification.comparison import Difference, Tolerance, compare
from onnx_prism.verification.counterparts import Counterparts
from onnx_prism.verification.evaluators import EvaluationError, Evaluator, Feeds, Outputs

Evaluators: TypeAlias = Callable[[Model], Sequence[Evaluator]]

# Bounds the memory that a run holds, and the time that a module takes to compile.
_MOST_VALUES_IN_A_RUN = 200


@dataclass(frozen=True)
class Divergence:
    value: str
    """The first that differs. Those that it is computed from agree, or have no counterpart."""
    compared: Mapping[str, Difference]


def find_divergence(
    pair: Counterparts, outputs: Sequence[str], feeds: Feeds, tolerance: Tolerance, runtimes: Sequence[Evaluators]
) -> Divergence | None:
    """Walk back from the outputs that differ. A difference that vanishes again before them is not the cause.

    None if the outputs agree once inner values are outputs too. Raises if the models then do not run.
    """
    compared: dict[str, Difference] = {}

    def agrees(name: str) -> bool:
        return name in compared and not compared[name].problem

    first = None
    while True:
        suspects = [name for name in pair.before.behind([first] if first else outputs, agrees) if name in pair.names]
        first = next((name for name in suspects if name in compared), None)
        suspects = pair.before.behind([first], agrees) if first else suspects
        untried = [name for name in suspects if name in pair.names and name not in compared]
        if not untried:
            return Divergence(first, compared) if first else None
        names = untried[:: -math.ceil(len(untried) / _MOST_VALUES_IN_A_RUN)]
        expected = values_of(pair.before.model, names, feeds, runtimes[0])
        actual = values_of(pair.after.model, [pair.names[name] for name in names], feeds, runtimes[1])
        compared |= {name: compare(expected[name], actual[pair.names[name]], tolerance) for name in names}


def values_of(model: Model, names: Sequence[str], feeds: Feeds, evaluators: Evaluators) -> Outputs:
    probe = ModelProto()
    probe.CopyFrom(model.proto)
    declared = {info.name for info in probe.graph.output}
    for name in dict.fromkeys(names):
        if name not in declared:
            probe.graph.output.add(name=name)
    failures = []
    for evaluator in evaluators(Model(probe, model.file, model.folder)):
        try:
            return evaluator(feeds)
        except EvaluationError as error:
            failures.append(error)
    raise failures[0]
