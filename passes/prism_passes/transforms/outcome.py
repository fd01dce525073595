"""What a decomposition found, and what it did."""

from collections import Counter
from dataclasses import dataclass, field

from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.errors import Diagnostic, ModelError, Untyped, counted, suggestion
from prism_passes.rewrite.target import TO_BE_REMOVED
from prism_passes.transforms.legalize import Finding


@dataclass
class Outcome:
    first_opset: int
    opset: int
    findings: list[Finding] = field(default_factory=list)
    obstacles: list[Diagnostic] = field(default_factory=list)
    """What blocks the model as a whole, rather than one node."""
    lowers_ir_version: bool = False
    inlined_functions: int = 0
    resolved_sequence_reads: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    """The operators that were rebuilt, because the target lacks a part of each."""
    restructured: dict[str, int] = field(default_factory=dict)
    """What was replaced by a pass, and not by a rule."""

    @property
    def blocked(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocker]

    def raise_if_blocked(self, verb: str = "decomposed") -> None:
        if diagnostics := self.blockers(verb):
            raise ModelError(*diagnostics)

    def blockers(self, verb: str = "decomposed") -> list[Diagnostic]:
        """Nodes from text are named one by one, at their lines. Others are counted, for each reason."""
        groups: dict[object, list[Finding]] = {}
        # Types are unknown behind an operator without a rule, which is then the one to name.
        causes = [finding for finding in self.blocked if not isinstance(finding.blocker, Untyped)]
        for finding in causes or self.blocked:
            groups.setdefault((finding.operator, str(finding.blocker), finding.place), []).append(finding)
        diagnostics = list(self.obstacles)
        for first, *others in groups.values():
            why = "" if first.objection == TO_BE_REMOVED else f"it {first.objection}, and "
            more = f" (and {len(others)} more like it)" if others else ""
            problem = f"cannot be {verb}: {why}{first.blocker}{more}{meant(first.operator)}"
            diagnostics.append(Diagnostic(first.place, f"{first.title}: {problem}"))
        return diagnostics

    @property
    def is_reachable(self) -> bool:
        return not self.blocked and not self.obstacles

    @property
    def changes_nothing(self) -> bool:
        routed = [finding for finding in self.findings if not finding.stays]
        work = routed, self.obstacles, self.inlined_functions, self.fused, self.resolved_sequence_reads
        return not any([*work, self.restructured, self.lowers_ir_version]) and self.opset == self.first_opset

    @property
    def fallbacks(self) -> Counter[str]:
        """The operators that are left to the CPU."""
        return Counter(str(call.operator) for each in self.findings if each.plan for call in each.plan.fallbacks)

    def notes(self) -> list[str]:
        """Where the routes approximate, or leave the chip."""
        caveats = Counter(caveat for finding in self.findings if finding.plan for caveat in finding.plan.caveats)
        notes = [f"the result {caveat} ({counted(count, 'node')})" for caveat, count in caveats.items()]
        tally = ", ".join(f"{count} {kind}" for kind, count in self.fallbacks.items())
        return notes + [f"the result leaves {tally} to the CPU"] * bool(tally)


def meant(operator: Operator) -> str:
    """A suggestion for a standard operator's name in the wrong case."""
    if operator.is_standard or operator.domain:
        return ""
    return suggestion(operator.kind, [x for x in operators.standard_domains() if x.lower() == operator.kind.lower()])
