"""What a decomposition is asked to do."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import prism_passes.rules  # noqa: F401  (registers the rules)
from prism_passes.dialect import operators
from prism_passes.dialect.operators import LOSSES, NEWEST_OPSET
from prism_passes.dialect.program import Node, Program
from prism_passes.errors import UsageError, suggestion
from prism_passes.reading import PathLike
from prism_passes.rewrite.planner import can_decompose
from prism_passes.rewrite.rule import ATEN, all_rules
from prism_passes.rules.loss.decompositions import LOSS_FORMS
from prism_passes.targets.files import load_target
from prism_passes.targets.target import TargetFile
from prism_passes.transforms.outcome import meant
from prism_passes.transforms.ports import Specialize

OLDEST_TARGET_OPSET = 10
_FIRST_OPSET_WITH_FUNCTIONS = 15


@dataclass(frozen=True)
class Request:
    target: PathLike | TargetFile | None = None
    ops: Iterable[str] | None = None
    opset: int | None = None
    loss_form: str | None = None
    input_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    approximate: bool = False
    input_values: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    partial: bool = False
    """Leave what has no route, and list it."""
    further_ops: Sequence[str] = ()
    """To remove besides whatever the other options do."""
    enable_conv_to_matmul: bool = False
    """onnx-mlir's way to name Conv as such. `target=stablehlo` is its way to name Softmax."""

    def __post_init__(self) -> None:
        if self.loss_form not in (None, *LOSS_FORMS):
            forms = " or ".join(map(repr, LOSS_FORMS))
            raise UsageError(f"the loss form is '{self.loss_form}', but must be {forms}")
        further = [
            *self.further_ops,
            *["Conv"] * self.enable_conv_to_matmul,
            *["Softmax"] * (self.target == "stablehlo"),
        ]
        file = self.target if self.target is None or isinstance(self.target, TargetFile) else None
        if file is not self.target and self.target != "stablehlo":
            file = load_target(cast(PathLike, self.target))
        checked = {
            "ops": None if self.ops is None else _checked_names(self.ops),
            "further_ops": _checked_names(further),
        }
        for name, value in (checked | {"target": file, "opset": _checked_opset(self.opset, file)}).items():
            object.__setattr__(self, name, value)

    @property
    def file(self) -> TargetFile | None:
        return cast(TargetFile | None, self.target)

    @property
    def specialization(self) -> Specialize:
        return Specialize(self.input_shapes, self.input_values, self.outputs)

    @property
    def fixes_inputs(self) -> bool:
        return bool(self.input_shapes or self.input_values)

    def opset_for(self, own: int) -> int:
        """The one that was asked for, or else the nearest to the model's own that the target takes."""
        if self.opset or self.file is None:
            return self.opset or own
        return min(max(own, self.file.opsets[0]), self.file.opsets[-1])

    @property
    def keeps_functions(self) -> bool:
        is_too_old = self.opset is not None and self.opset < _FIRST_OPSET_WITH_FUNCTIONS
        return not is_too_old and not self.fixes_inputs and (self.file is None or self.file.local_functions)

    @property
    def is_plain(self) -> bool:
        return self.ops is None and self.target is None

    def names_to_remove(self, program: Program) -> set[str]:
        names = {*(self.ops or ()), *self.further_ops}
        if self.ops is None and (self.loss_form or (self.is_plain and self.opset is None)):
            names |= set(LOSSES)
        return names | private_operators(program) if self.is_plain else names


def private_operators(program: Program) -> set[str]:
    """Those of onnxruntime's that have a rule. Warns of the others."""
    callee, names, without_rule = program.library().callee, set(), dict[str, Node]()
    for node in program.walk():
        operator = node.operator
        is_private = operator.domain in ("", ATEN) or operator.domain.startswith("com.microsoft")
        if is_private and not operator.is_standard and not callee(node) and node.dialect_name not in operators.EXTRAS:
            if can_decompose(operator.standardized):
                names.add(str(operator))
            else:
                without_rule.setdefault(str(operator), node)
    stays = "this operator is not in the standard and has no rule, so it stays"
    program.warnings += [node.diagnostic(stays + meant(node.operator), "warning") for node in without_rule.values()]
    return names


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


def _checked_opset(opset: int | None, file: TargetFile | None) -> int | None:
    if opset is None:
        return None
    if not re.fullmatch(r"\d{1,9}", str(opset)) or not OLDEST_TARGET_OPSET <= int(opset) <= NEWEST_OPSET:
        raise UsageError(f"the opset is {opset!r}, but must be from {OLDEST_TARGET_OPSET} to {NEWEST_OPSET}")
    if file and int(opset) not in file.opsets:
        raise UsageError(f"the opset is {opset}, but {file.name} takes {file.opsets[0]} to {file.opsets[-1]}")
    return int(opset)
