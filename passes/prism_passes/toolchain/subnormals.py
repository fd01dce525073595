"""Making a processor compute with subnormal numbers, which IREE's threads tell it to take for zero."""

from iree.compiler import ir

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
