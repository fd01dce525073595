"""What a decomposition is asked to do."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import prism_passes.rules  # noqa: F401  (registers the rules)
from prism_passes.dialect import operators
from prism_passes.dialect.operators import NEWEST_OPSET
from prism_passes.errors import UsageError, suggestion
from prism_passes.reading import PathLike
from prism_passes.rewrite.rule import all_rules
from prism_passes.rules.loss import LOSS_FORMS, LOSSES
from prism_passes.targets.files import load_target
from prism_passes.targets.target import TargetFile

OLDEST_TARGET_OPSET = 10
_FIRST_OPSET_WITH_FUNCTIONS = 15


@dataclass(frozen=True)
class Request:
    """The options of `decompose`, checked."""

    target: TargetFile | None = None
    ops: frozenset[str] | None = None
    opset: int | None = None
    loss_form: str | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    approximate: bool = False
    further_ops: frozenset[str] = frozenset()
    """To remove besides whatever the other options do."""

    @classmethod
    def of(
        cls,
        *,
        target: PathLike | None = None,
        ops: Iterable[str] | None = None,
        opset: int | str | None = None,
        loss_form: str | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        approximate: bool = False,
    ) -> "Request":
        if loss_form not in (None, *LOSS_FORMS):
            raise UsageError(f"the loss form is '{loss_form}', but must be {' or '.join(map(repr, LOSS_FORMS))}")
        file = None if target is None else load_target(target)
        names = None if ops is None else _checked_names(ops)
        return cls(file, names, _checked_opset(opset, file), loss_form, input_shapes or {}, approximate)

    def opset_for(self, own: int) -> int:
        """The one that was asked for, or else the nearest to the model's own that the target takes."""
        if self.opset or self.target is None:
            return self.opset or own
        return min(max(own, self.target.opsets[0]), self.target.opsets[-1])

    @property
    def keeps_functions(self) -> bool:
        is_too_old = self.opset is not None and self.opset < _FIRST_OPSET_WITH_FUNCTIONS
        return not is_too_old and not self.input_shapes and (self.target is None or self.target.local_functions)


def _checked_names(ops: Iterable[str]) -> frozenset[str]:
    """A private operator may be named with its domain or without."""
    spellings = {kind: {kind} for kind in operators.standard_domains()}
    for rule in all_rules():
        for domain in rule.domains or ():
            name = str(operators.operator(rule.kind, domain, 1))
            spellings.setdefault(name, set()).add(name)
            spellings.setdefault(rule.kind, set()).add(name)
    given = [name.strip() for name in (ops.split(",") if isinstance(ops, str) else ops)]
    if unknown := [name for name in given if name not in spellings]:
        raise UsageError(f"'{unknown[0]}' is not an ONNX operator{suggestion(unknown[0], spellings)}")
    names = frozenset().union(*(spellings[name] for name in given))
    # Whoever lacks the cross-entropy is not helped by the likelihood loss that it steps down to.
    return names | set(LOSSES[1:]) if LOSSES[0] in names else names


def _checked_opset(opset: int | str | None, file: TargetFile | None) -> int | None:
    if opset is None:
        return None
    if not re.fullmatch(r"\d{1,9}", str(opset)) or not OLDEST_TARGET_OPSET <= int(opset) <= NEWEST_OPSET:
        raise UsageError(f"the opset is {opset!r}, but must be from {OLDEST_TARGET_OPSET} to {NEWEST_OPSET}")
    if file and int(opset) not in file.opsets:
        raise UsageError(f"the opset is {opset}, but {file.name} takes {file.opsets[0]} to {file.opsets[-1]}")
    return int(opset)
