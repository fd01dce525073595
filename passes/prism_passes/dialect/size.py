"""The limits on a program's size. ONNX's inference walks each call of a local function, so these come first."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter

from prism_passes import limits
from prism_passes.dialect.graph import Function, Graph
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError


def check_size(program: Program) -> None:
    library = program.library()
    sizes, depths = Counter[Function](), Counter[Function]()
    calls: dict[Function, list[tuple[Node, Function]]] = {function: [] for function in program.functions}

    def visit(function: Function, graph: Graph, depth: int) -> None:
        for node in graph.nodes():
            sizes[function] += 1
            if callee := library.callee(node):
                calls[function].append((node, callee))
            for region in node.regions.values():
                if depth == limits.DEEPEST_SUBGRAPH:
                    raise ModelError(node.diagnostic(f"subgraphs nest deeper than the limit of {depth}"))
                visit(function, region, depth + 1)

    for function in program.functions:
        visit(function, function.body, 0)
    try:
        order = list(TopologicalSorter({f: [callee for _, callee in made] for f, made in calls.items()}).static_order())
    except CycleError as error:
        callee, caller = error.args[1][:2]
        node = next(node for node, called in calls[caller] if called is callee)
        raise ModelError(node.diagnostic("this function calls itself, which ONNX does not allow")) from None
    for function in order:
        for node, callee in calls[function]:
            sizes[function] += sizes[callee]
            depths[function] = max(depths[function], depths[callee] + 1)
            if depths[function] > limits.DEEPEST_CALL:
                raise ModelError(node.diagnostic(f"calls nest deeper than the limit of {limits.DEEPEST_CALL}"))
        if sizes[function] > limits.MOST_NODES:
            written_out = ", with its functions written out," if calls[function] else ""
            problem = f"it has{written_out} more nodes than the limit of {limits.MOST_NODES:,}; split the model"
            raise ModelError.about(program.file, problem)
