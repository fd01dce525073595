"""The outcome of verification: a pass, a failure, or an honest "inconclusive"."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from onnx_prism.verification.blame import Culprit
from onnx_prism.verification.comparison import Difference
from onnx_prism.verification.original import GIVE_INPUTS, Inconclusive, inconclusive
from prism_passes.errors import Diagnostic, ModelError, Place, printable

_MOST_INPUTS_SHOWN = 5


@dataclass(frozen=True)
class RunRecord:
    shapes: dict[str, list[int]]
    runtime: str
    oracle: str

    def __str__(self) -> str:
        shapes = [f"{name} {shape}" for name, shape in self.shapes.items()]
        if len(shapes) > _MOST_INPUTS_SHOWN + 1:
            shapes[_MOST_INPUTS_SHOWN:] = [f"and {len(shapes) - _MOST_INPUTS_SHOWN} more"]
        return f"{', '.join(shapes) or 'no inputs'}: {self.runtime}, against the original on {self.oracle}"


@dataclass
class Report:
    """It has the fields of `onnx-prism verify --json`, and is true only if the results agree."""

    file: str
    runs: list[RunRecord] = field(default_factory=list)
    """Those on ordinary or given inputs."""
    probes: int = 0
    differences: dict[str, Difference] = field(default_factory=dict)
    failure: str | None = None
    """Why the rewritten model does not run."""
    doubt: Inconclusive | None = None
    """Why the runs could not go on."""
    first_difference: Culprit | None = None
    fallback: str | None = None
    """What a toolchain leaves to the CPU."""
    notes: list[str] = field(default_factory=list)

    def add(self, run: RunRecord | None, differences: Mapping[str, Difference]) -> None:
        """None stands for a probe. Its errors may be as huge as its inputs, so they show only if it fails."""
        self.runs += [run] if run else []
        self.probes += not run
        for name, difference in differences.items():
            shown = difference if run or difference.problem else replace(difference, largest_error=0.0)
            self.differences[name] = self.differences.get(name, Difference()) | shown

    def __str__(self) -> str:
        outputs = [
            f"output '{name}': largest error {difference.largest_error:.3g}"
            if difference.numbers or difference.problem or not difference.elements
            else f"output '{name}': nothing but NaN"
            for name, difference in self.differences.items()
        ]
        lines = [*map(str, self.runs), *outputs]
        if self.verdict == "agree":
            lines.append("verified: the results agree")
        return "\n".join(map(printable, lines))

    def __bool__(self) -> bool:
        return self.verdict == "agree"

    @property
    def outputs(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"largest_error": d.largest_error if math.isfinite(d.largest_error) else None, "problem": d.problem}
            for name, d in self.differences.items()
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "runs": [asdict(run) for run in self.runs],
            "probes": self.probes,
            "outputs": self.outputs,
            "first_difference": self.first_difference and asdict(self.first_difference),
            "fallback": self.fallback,
        }

    @property
    def verdict(self) -> str:
        return "differ" if self._problems() else "inconclusive" if self.doubt or self._doubt() else "agree"

    def raise_unless_passed(self) -> None:
        if errors := [Diagnostic(Place(self.file), problem) for problem in self._problems()]:
            texts = [*self.notes, *(self.first_difference.notes() if self.first_difference else ())]
            notes = [Diagnostic(Place(self.file), text, "note") for text in texts]
            raise ModelError(errors[0], *notes, *errors[1:])  # a long list is cut short
        if self.doubt:
            raise self.doubt
        if doubt := self._doubt():
            raise inconclusive(self.file, f"{doubt}; {GIVE_INPUTS}")

    def _problems(self) -> list[str]:
        outputs = [
            f"results differ in output '{name}': {d.problem}" for name, d in self.differences.items() if d.problem
        ]
        failure = f"results differ: the original has results, and this does not run: {self.failure}"
        return [*outputs, failure] if self.failure else outputs

    def _doubt(self) -> str | None:
        if only_nan := [name for name, d in self.differences.items() if d.elements and not d.numbers]:
            return f"output '{only_nan[0]}' is nothing but NaN"
        return None if any(d.numbers for d in self.differences.values()) else "the outputs are empty"
