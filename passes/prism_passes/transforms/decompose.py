"""The decomposition pass: replace each node that a target does not take, by the planner's route."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from prism_passes.dialect import operators, types
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.verifier import verify
from prism_passes.errors import ModelError, Refusal, UsageError, suggestion
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.planner import Plan, Planner, Target
from prism_passes.rewrite.trace import Step
from prism_passes.rules.loss import LOSS_FORMS, LOSSES
from prism_passes.transforms.local_functions import called_functions, specialize_functions
from prism_passes.transforms.shape_inference import infer_shapes


class EverythingExcept:
    """The target that takes all operators but some."""

    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = kinds

    def may_object(self, operator: Operator) -> bool:
        return operator.kind in self._kinds and operator.is_standard

    def objection(self, call: Call) -> str | None:
        return "is to be removed too" if self.may_object(call.operator) else None


def decompose(program: Program, *, ops: Iterable[str] | None = None, loss_form: str | None = None) -> Counter[str]:
    """Remove the operators named in `ops`, by default the two losses. Returns how many nodes of each were replaced."""
    if loss_form not in (None, *LOSS_FORMS):
        raise UsageError(f"the loss form is '{loss_form}', but must be {' or '.join(map(repr, LOSS_FORMS))}")
    if ops is None:
        _warn_about_private_operators(program)
    kinds = set(LOSSES) if ops is None else _checked_kinds(ops)
    return legalize(program, EverythingExcept(kinds), loss_form or "onehot")


def _checked_kinds(ops: Iterable[str]) -> set[str]:
    kinds = {kind.strip() for kind in (ops.split(",") if isinstance(ops, str) else ops)}
    if unknown := sorted(kinds - operators.standard_domains().keys()):
        raise UsageError(
            f"'{unknown[0]}' is not an ONNX operator{suggestion(unknown[0], operators.standard_domains())}"
        )
    # Whoever lacks the cross-entropy is not helped by the likelihood loss that it steps down to.
    return kinds | set(LOSSES[1:]) if LOSSES[0] in kinds else kinds


def _warn_about_private_operators(program: Program) -> None:
    callee = called_functions(program)
    first_of_kind: dict[str, Node] = {}
    for node in program.walk():
        operator = node.operator
        is_private = not operator.is_standard and (operator.domain == "" or operator.domain.startswith("com.microsoft"))
        if is_private and not callee(node):
            first_of_kind.setdefault(str(operator), node)
    program.warnings += [
        node.diagnostic("this operator is not in the standard and has no rule, so it stays", "warning")
        for node in first_of_kind.values()
    ]


def legalize(program: Program, target: Target, loss_form: str | None) -> Counter[str]:
    def is_suspect(node: Node) -> bool:
        return target.may_object(node.operator)

    if not any(map(is_suspect, program.walk())):
        return Counter()
    infer_shapes(program)
    specialize_functions(program, is_suspect)
    verify(program)  # again, now that the types are known

    planner = Planner(target, loss_form)
    plans, failures = [], []
    for node in filter(is_suspect, program.walk()):
        try:
            call = Call.of_node(node)
            if target.objection(call):
                plans.append((node, planner.plan(call)))
        except Refusal as refusal:
            failures.append(node.diagnostic(f"cannot be decomposed: {refusal}"))
    if failures:
        raise ModelError(*failures)
    replaced = Counter(str(node.operator) for node, _ in plans)
    for node, plan in plans:
        _replace(node, plan)
    return replaced


def _replace(node: Node, plan: Plan) -> None:
    program, builder = node.program, Builder(node)
    prefix = node.name or program.names.get(node.results[0], "") if node.origin or node.name else ""
    constants: dict[Call, Sequence[Value]] = {}

    def emit(step: Step, inputs: list[Value | None]) -> Sequence[Value]:
        call = step.call
        if call in constants:
            return constants[call]
        result_types = [types.NONE if output is None else str(output.type) for output in step.outputs]
        name = f"{prefix}/{call.operator.kind}" if prefix and step.inputs else ""
        results = builder.add(call.operator, inputs, result_types, call.attributes.values(), name=name).results
        if call.operator.kind == "Constant":
            constants[call] = results
        return results

    for old, new in zip(node.outputs, plan.run(node.inputs, emit), strict=True):
        if old is not None:
            program.replace(old, new)
    node.erase()
