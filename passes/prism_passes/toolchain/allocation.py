"""Making a module take its memory from the device's allocator, where the runtime can keep it between calls.

Left alone, IREE maps every block of over 64 MiB afresh in each call, and the page faults take longer than the work.
"""

from iree.compiler import ir
from iree.compiler.dialects import stream


def use_the_allocator(module: ir.Operation) -> None:
    """Edits IREE's `stream` stage. In a loop the host waits for each turn, so the next reuses its blocks."""
    allocations: list[stream.ResourceAllocaOp] = []

    def collect(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "stream.resource.alloca":
            allocations.append(operation.opview)
        return ir.WalkResult.SKIP if operation.name.endswith(".executable") else ir.WalkResult.ADVANCE

    module.walk(collect, ir.WalkOrder.PRE_ORDER)
    for allocation in allocations:
        _allocate_at_once(allocation)


def _allocate_at_once(queued: stream.ResourceAllocaOp) -> None:
    resource, is_ready = queued.results
    users = [use.owner.opview for use in resource.uses]
    # A block that is handed to another part of the function is freed there, out of sight.
    if any(len(user.successors) or user.operation.name.startswith("scf.") for user in users):
        return
    with ir.InsertionPoint(queued), queued.location:
        now = stream.TimepointImmediateOp().result
        whole = stream.ResourceAllocOp(resource.type, queued.storage_size, uninitialized=True, affinity=queued.affinity)
    for release in (user for user in users if isinstance(user, stream.ResourceDeallocaOp)):
        release.result_timepoint.replace_all_uses_with(release.await_timepoint or now)
        release.erase()
    resource.replace_all_uses_with(whole.result)
    is_ready.replace_all_uses_with(queued.await_timepoint or now)
    queued.erase()
