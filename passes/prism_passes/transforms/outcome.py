"""What a decomposition found, and what blocks it."""

from collections import Counter
from dataclasses import dataclass, field

from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.errors import Diagnostic, ModelError, counted, suggestion
from prism_passes.rewrite.call import UNTYPED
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

    @property
    def blocked(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocker]

    def raise_if_blocked(self, verb: str = "decomposed") -> None:
        """Nodes from text are named one by one, at their lines. Others are counted, for each reason."""
        groups: dict[object, list[Finding]] = {}
        # Types are unknown behind an operator without a rule, which is then the one to name.
        causes = [finding for finding in self.blocked if UNTYPED not in str(finding.blocker)]
        for finding in causes or self.blocked:
            groups.setdefault((finding.operator, finding.blocker, finding.node.place), []).append(finding)
        diagnostics = list(self.obstacles)
        for first, *others in groups.values():
            why = "" if first.objection == TO_BE_REMOVED else f"it {first.objection}, and "
            more = f" (and {len(others)} more like it)" if others else ""
            hint = meant(first.operator)
            diagnostics.append(first.node.diagnostic(f"cannot be {verb}: {why}{first.blocker}{more}{hint}"))
        if diagnostics:
            raise ModelError(*diagnostics)

    @property
    def is_reachable(self) -> bool:
        return not self.blocked and not self.obstacles

    @property
    def changes_nothing(self) -> bool:
        work = self.findings, self.obstacles, self.inlined_functions, self.fused, self.resolved_sequence_reads
        return not any(work) and self.opset == self.first_opset and not self.lowers_ir_version

    def notes(self) -> list[str]:
        """Where the routes approximate."""
        caveats = Counter(caveat for finding in self.findings if finding.plan for caveat in finding.plan.caveats)
        return [f"the result {caveat} ({counted(count, 'node')})" for caveat, count in caveats.items()]


def meant(operator: Operator) -> str:
    """A suggestion for a standard operator's name in the wrong case."""
    if operator.is_standard or operator.domain:
        return ""
    return suggestion(operator.kind, [x for x in operators.standard_domains() if x.lower() == operator.kind.lower()])
