"""Model-local functions: specialising them for their calls, and inlining them."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from onnx import FunctionProto

from prism_passes.analysis.propagation import ShapeAnalysis, analyze
from prism_passes.dialect.builder import Builder, arguments_of, instantiate, resolve_references
from prism_passes.dialect.program import Function, Node, Program
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class InlineFunctions(Pass[None], name="inline-functions"):
    """Put the nodes of each local function in the place of its calls."""

    def apply(self, program: Program) -> None:
        library = program.library()
        pending = [node for function in program.functions if function.defines is None for node in function.body.walk()]
        while pending:
            call = pending.pop()
            if (callee := library.callee(call)) is None:
                continue
            builder = Builder(call)
            values = dict(zip(callee.body.arguments, arguments_of(call, callee, builder.no_value), strict=True))
            copies = [builder.copy(node, values) for node in callee.body.nodes(structural=True)[:-1]]
            nodes = [*copies, *(node for copy in copies for body in copy.regions.values() for node in body.walk())]
            resolve_references(nodes, call, callee)
            for node in nodes:
                node.name = f"{call.name or call.operator.kind}/{node.name or node.operator.kind}"
                for result in node.results:
                    program.names.pop(result, None)
            call.replace_with([values[result] for result in callee.body.results])
            pending += nodes
        program.statistics[self.name] += len(library.functions)
        for function in library.functions:
            program.erase_function(function)


@dataclass(frozen=True)
class SpecializeFunctions(Pass[None], name="specialize-functions"):
    """Give each local function one typed copy for each different way in which it is called.

    The first copy keeps the function's name. One that is never called is dropped.
    """

    only_with: Callable[[Node], bool] = bool
    """Functions that hold no such node are left alone."""

    def apply(self, program: Program) -> None:
        library = program.library()
        verdicts: dict[Function, bool] = {}

        def is_affected(function: Function) -> bool:
            if function not in verdicts:
                callees = [(node, library.callee(node)) for node in function.body.walk()]
                verdicts[function] = any(
                    is_affected(callee) if callee else self.only_with(node) for node, callee in callees
                )
            return verdicts[function]

        affected = [function for function in library.functions if is_affected(function)]
        if affected:
            analyze(program)
        copies: dict[Hashable, Function] = {}
        names = set(library.names)
        copy_counts: Counter[Function] = Counter()
        # Until every call has its copy, inference must still find the originals; so the copies are named afterwards.
        definitions: dict[Function, FunctionProto] = {}
        callers = [function for function in program.functions if function.defines is None]
        calls: list[tuple[Node, Function]] = []
        while affected and callers:
            for call in callers.pop(0).body.walk():
                if (callee := library.callee(call)) is None or not is_affected(callee):
                    continue
                key = callee, tuple(map(program.spelling, call.operands)), tuple(call.mlir_attributes.items())
                if key not in copies:
                    copy_counts[callee] += 1
                    definition = _definition_of_copy(callee, copy_counts[callee], names)
                    copies[key] = instantiate(call, callee, f"{callee.symbol}.{copy_counts[callee]}")
                    ShapeAnalysis(program).run(copies[key])
                    definitions[copies[key]] = definition
                    callers.append(copies[key])
                calls.append((call, copies[key]))
        for function in affected:
            program.erase_function(function)
        for call, copy in calls:
            copy.defines = definitions[copy]
            if call.operator.kind != copy.defines.name:
                call.set_text("function_name", copy.defines.name)
                call.source = None


def _definition_of_copy(original: Function, number: int, names: set[str]) -> FunctionProto:
    assert original.defines is not None
    definition = FunctionProto()
    definition.CopyFrom(original.defines)
    while number > 1 and definition.name in names:
        definition.name = f"{original.defines.name}_{number}"
        number += 1
    names.add(definition.name)
    return definition
