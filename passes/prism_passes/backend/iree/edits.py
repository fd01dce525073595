"""What we change in a module between IREE's stages."""

import json
import re

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, stream


def record_batches(function: ir.Operation, source: str, key: str) -> None:
    """Edits IREE's `stream` stage. Locations lead to the lines of the source, where comments number the nodes."""
    node_of_line, batches = [-1, -1], list[list[object]]()
    for line in source.split("\n"):
        node_of_line.append(int(line.split()[-1]) if line.startswith("// node ") else node_of_line[-1])

    def record(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "stream.cmd.execute":
            batches.append([])
        elif operation.name == "stream.cmd.dispatch":
            nodes = {node_of_line[int(line)] for line in re.findall(r'mlir":(\d+):', str(operation.location))}
            batches[-1].append([operation.attributes["entry_points"][0].value[-1], sorted(nodes - {-1})])
        return ir.WalkResult.ADVANCE

    function.walk(record, ir.WalkOrder.PRE_ORDER)
    with function.context:
        records = {each.name: each.attr for each in function.attributes["iree.reflection"]}
        function.attributes["iree.reflection"] = ir.DictAttr.get(
            records | {key: ir.StringAttr.get(json.dumps(batches))}
        )


def use_the_allocator(module: ir.Operation) -> None:
    """Edits IREE's `stream` stage, so that the runtime can keep the memory between calls and between a loop's turns.

    Left alone, IREE maps every block of over 64 MiB afresh in each call, and the page faults take longer than the work.
    """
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


# Each clears the flags only if they are set, since writing the register is slow and reading it is not.
_CLEAR_FLUSH_FLAGS = {
    "x86-64": (
        "stmxcsr ($0); testl $$0x8040, ($0); jz 1f; andl $$~0x8040, ($0); ldmxcsr ($0); 1:",
        "r,~{flags},~{memory}",
    ),
    "aarch64": (r"mrs x9, fpcr\0Atbz x9, #24, 1f\0Abic x9, x9, #0x1000000\0Amsr fpcr, x9\0A1:", "r,~{x9},~{memory}"),
}


def keep_subnormals(module: ir.Operation, machine: str) -> None:
    """Edits IREE's `executable-targets` stage. Each dispatch does this for itself, so it holds under any runtime."""
    code, constraints = _CLEAR_FLUSH_FLAGS[machine]
    prologue = ir.Module.parse(
        f"""%one = llvm.mlir.constant(1 : i32) : i32
        %word = llvm.alloca %one x i32 : (i32) -> !llvm.ptr
        llvm.inline_asm has_side_effects "{code}", "{constraints}" %word : (!llvm.ptr) -> ()""",
        module.context,
    )

    def edit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name != "llvm.func":
            return ir.WalkResult.ADVANCE
        for block in list(operation.regions[0].blocks)[:1]:
            copy, first = prologue.operation.clone(ip=False), block.operations[0]
            for step in list(copy.regions[0].blocks[0].operations):
                step.move_before(first)
        return ir.WalkResult.SKIP

    module.walk(edit, ir.WalkOrder.PRE_ORDER)


def assume_no_alignment(module: ir.Operation) -> None:
    """Edits IREE's `executable-targets` stage, so that inputs need no copy. Unaligned moves are no slower."""

    def edit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "llvm.intr.assume" and '"align"' in str(operation.attributes.get("op_bundle_tags")):
            assumptions.append(operation)
        return ir.WalkResult.ADVANCE

    assumptions: list[ir.Operation] = []
    module.walk(edit)
    for assumption in assumptions:
        assumption.erase()


def tie_terms_to_their_loops(module: ir.Operation) -> None:
    """Edits IREE's `flow` stage, by which the folding is done."""
    generics: list[ir.Operation] = []

    def collect(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "linalg.generic":
            generics.append(operation)
        return ir.WalkResult.ADVANCE

    module.walk(collect)
    for generic in generics:
        if any("reduction" in str(kind) for kind in generic.attributes["iterator_types"]):
            _tie(generic)


def _tie(generic: ir.Operation) -> None:
    body = generic.regions[0].blocks[0]
    arguments = list(body.arguments)
    varying, accumulators = set(arguments), set(arguments[-len(generic.results) :])
    *operations, end = [each.operation for each in body.operations]
    for operation in operations:
        operands = list(operation.operands)
        is_last_step = not set(end.operands).isdisjoint(operation.results)
        if is_last_step and len(operands) == 2 and not accumulators.isdisjoint(operands):
            for index, operand in enumerate(operands):
                if operand not in varying:
                    _define_first_operand(generic)
                    operation.operands[index] = _seemingly_read(operand, arguments[0], operation)
        if operation.name == "linalg.index" or not varying.isdisjoint(operands):
            varying.update(operation.results)


def _define_first_operand(generic: ir.Operation) -> None:
    """It may be there only to give the loops their lengths, and hold nothing that can be read."""
    first = generic.operands[0]
    if isinstance(first, ir.OpResult) and first.owner.name == "tensor.empty":
        with ir.InsertionPoint(generic), generic.location:
            generic.operands[0] = linalg.fill(_zero(first.type.element_type), outs=[first])


def _zero(element: ir.Type) -> ir.Value:
    return arith.constant(element, 0.0 if isinstance(element, ir.FloatType) else 0)


def _seemingly_read(term: ir.Value, element: ir.Value, reader: ir.Operation) -> ir.Value:
    """The term, by way of a test of the element that never holds: no square has the bit for 2 set."""
    with ir.InsertionPoint(reader), reader.location:
        bits = ir.IntegerType.get_signless(element.type.width)
        number = element if element.type == bits else arith.bitcast(bits, element)
        if bits.width < 8:
            number = arith.extui(ir.IntegerType.get_signless(8), number)
        two = arith.constant(number.type, 2)
        never = arith.cmpi(arith.CmpIPredicate.eq, arith.andi(arith.muli(number, number), two), two)
        return arith.select(never, _zero(term.type), term)
