"""The recomposition pass: put back the composite operators that rules took apart."""

import re

import prism_passes.rules  # noqa: F401  (registers the fusions)
from prism_passes.dialect import types
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value, without_trailing_none
from prism_passes.rewrite.fusion import FUSIONS, Match
from prism_passes.transforms.canonicalize import eliminate_common_subexpressions, erase_with_dead_producers
from prism_passes.transforms.shape_inference import infer_shapes


def recompose(program: Program) -> None:
    infer_shapes(program)
    eliminate_common_subexpressions(program)
    while _sweep(program):
        pass


def _sweep(program: Program) -> bool:
    changed = False
    # Backwards, so that a mean is fused before the sum inside it is taken for a loss of its own.
    for node in reversed(list(program.walk())):
        for fusion in FUSIONS:
            if not node.erased and (match := fusion.match(node)):
                _fuse(node, match)
                changed = True
    return changed


def _fuse(root: Node, match: Match) -> None:
    program = root.program

    def can_take_over(value: Value | None) -> bool:
        users = [] if value is None else [user for user in program.users(value) if user not in inside]
        return bool(users) and all(root.precedes(user) for user in users)

    # A further output is taken over only if all its users come later; otherwise they keep the old operators.
    inside = _dead_without(root, match)
    others = [value if can_take_over(value) else None for value in match.outputs[1:]]
    outputs = without_trailing_none([match.outputs[0], *others])
    result_types = [types.NONE if value is None else program.spelling(value) for value in outputs]
    name = re.sub(rf"(?<=.)/{root.operator.kind}(_\d+)?$", "", root.name)  # the name it had before it was decomposed
    fused = Builder(root).add(
        match.call.operator, match.inputs, result_types, match.call.attributes.values(), name=name
    )

    program.replace(outputs[0], fused.results[0])
    erase_with_dead_producers(root)
    for old, new in zip(outputs[1:], fused.results[1:], strict=False):
        if old is not None and (producer := program.producer(old)):
            program.replace(old, new)
            erase_with_dead_producers(producer)


def _dead_without(root: Node, match: Match) -> set[Node]:
    """The nodes between the match's inputs and its root that nothing else needs."""
    program, inputs, dead, pending = root.program, set(match.inputs), {root}, [root]
    while pending:
        for operand in pending.pop().operands:
            producer = None if operand in inputs else program.producer(operand)
            users = [user for result in producer.results for user in program.users(result)] if producer else []
            if producer and producer not in dead and dead.issuperset(users):
                dead.add(producer)
                pending.append(producer)
    return dead
