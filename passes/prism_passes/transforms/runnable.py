"""Without a target, a node that onnxruntime could run must not become one for which it has no kernel."""

from collections.abc import Callable
from contextlib import suppress

from prism_passes.dialect.caching import Memo
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.plan import Plan
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.target import Target
from prism_passes.rules.loss import LOSSES
from prism_passes.targets.files import load_target


def runnable_routes(planner: Planner, planner_for: Callable[[Target], Planner]) -> Callable[[Call], Plan]:
    """The planner's route, unless only another one runs: opset 11 allows a Clip in float64, which has no kernel."""
    planners = Memo(planner_for)

    def route(call: Call) -> Plan:
        plan = planner.plan(call)
        if call.operator.kind in LOSSES:  # their forms are fixed
            return plan
        runtime = load_target("onnxruntime")
        ran = not call.operator.is_standard or runtime.objection(call) is None
        if ran and planner.opset in runtime.opsets and any(runtime.objection(x.call) for x in plan.final_steps()):
            with suppress(Refusal):
                if (other := planners[runtime].plan(call)).caveats == plan.caveats:
                    return other
        return plan

    return Memo(route).__getitem__
