"""Writing a planned route into a graph."""

from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.plan import Plan, PlannedLoop
from prism_passes.rewrite.trace import Step

Written = dict[tuple[Call, tuple[frozenset[Value | None], ...]], Sequence[Value]]


def emit_plan(
    plan: Plan,
    inputs: Sequence[Value | None],
    builder: Builder,
    prefix: str,
    kept: str = "",
    shared: Written | None = None,
) -> list[Value | None]:
    """Write the route's operators, named `prefix/Operator`; one of the kind `kept` is named `prefix` itself.

    Routes that are written one after another reuse each other's operators if they are given one `shared`.
    """

    def emit(step: Step, operands: list[Value | None]) -> Sequence[Value]:
        call, kind = step.call, step.call.operator.kind
        result_types = [types.NONE if output is None else str(output.type) for output in step.outputs]
        name = "" if not prefix or not step.inputs else prefix if kind == kept else f"{prefix}/{kind}"
        return builder.add(call.operator, operands, result_types, call.attributes.values(), name=name).results

    values, (steps, outputs) = list(inputs), plan.schedule
    for step, numbers in steps:
        operands = [None if number is None else values[number] for number in numbers]
        if isinstance(step, PlannedLoop):
            results = _emit_loop(step, operands, builder, prefix and f"{prefix}/Loop")
        elif shared is None:
            results = emit(step, operands)
        else:
            key = step.call, tuple(frozenset([value]) for value in operands)  # comparing a value with None raises
            results = shared[key] = shared.get(key) or emit(step, operands)
        values += results[: len(step.outputs)]
    return [None if number is None else values[number] for number in outputs]


def _emit_loop(step: PlannedLoop, operands: Sequence[Value | None], builder: Builder, name: str) -> Sequence[Value]:
    count = len(step.call.operands)
    arguments, results = (
        [str(x.type) for x in each if x is not None] for each in (step.plan.trace.inputs, step.outputs)
    )
    loop = builder.add(step.call.operator, operands[:count], results, name=name, regions={"body": arguments[:count]})
    body = loop.regions["body"]
    inner = Builder(body)
    yielded = emit_plan(step.plan, [*body.arguments, *operands[count:]], inner, name)
    inner.terminate("onnx.Yield", [value for value in yielded if value is not None])
    return loop.results
