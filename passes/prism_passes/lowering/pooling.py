"""Making a module take its memory from the device's allocator, where the runtime can keep it between calls.

Left alone, IREE maps every block of over 64 MiB afresh in each call, and the page faults take longer than the work.
"""

from iree.compiler import ir
from iree.compiler.dialects import stream


def use_the_allocator(module: ir.Operation) -> None:
    """Edits IREE's `stream` stage. Blocks inside loops stay as they are: the host would run ahead and take them all."""
    for function in module.regions[0].blocks[0].operations:
        if function.operation.name == "util.func":
            for block in function.regions[0].blocks:
                allocations = [each for each in block.operations if isinstance(each, stream.ResourceAllocaOp)]
                for allocation in allocations if allocations and not _is_in_a_loop(block) else ():
                    _allocate_at_once(allocation)


def _is_in_a_loop(block: ir.Block) -> bool:
    seen, pending = set[ir.Block](), list(block.successors)
    while pending and block not in seen:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            pending += each.successors
    return block in seen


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
