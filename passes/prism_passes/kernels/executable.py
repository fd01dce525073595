"""A kernel as an IREE executable that bypasses IREE's own tiling."""

from collections.abc import Sequence
from typing import Protocol

from prism_passes.codegen.elements import I32, INDEX, Element
from prism_passes.codegen.scalars import Code, Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.buffer import BITS16, Buffer


class Kernel(Protocol):
    """Must be hashable: equal kernels share one executable."""

    @property
    def name(self) -> str: ...

    def write(self, workgroup: "Workgroup") -> None: ...


class Workgroup:
    """What one workgroup sees: its number, the sizes it was passed, and its buffers, inputs before outputs."""

    def __init__(self, layout: str, size_count: int) -> None:
        self.code = Code()
        self.number = self.code.value("hal.interface.workgroup.id[0] : index", INDEX)
        self.sizes: Sequence[Scalar] = [
            self.code.value(f"hal.interface.constant.load layout({layout}) ordinal({ordinal}) : i32", I32).to(INDEX)
            for ordinal in range(size_count)
        ]
        self._layout = layout
        self._bound = 0

    def next_buffer(self, dtype: DType) -> Buffer:
        stored = BITS16 if dtype == types.BFLOAT16 else Element.of(dtype)
        # Nothing reads the length of the memref, and nothing may assume that it is aligned.
        zero, unbounded = self.code.constant(0), self.code.constant(2**48)
        name = self.code.assign(
            f"hal.interface.binding.subspan layout({self._layout}) binding({self._bound}) "
            f"offset({zero.name}) : memref<?x{stored.spelling}>{{{unbounded.name}}}"
        )
        self._bound += 1
        return Buffer(self.code, name, stored, Element.of(types.widened(dtype)))

    def share_of(self, tasks: Scalar, tasks_per_group: Scalar) -> tuple[Scalar, Scalar, int]:
        """The bounds of a loop over this workgroup's tasks."""
        first = self.number * tasks_per_group
        return first, (first + tasks_per_group).minimum(tasks), 1

    def stack_buffer(self, dtype: DType, length: int) -> Buffer:
        element = Element.of(dtype)
        spelled = f"memref<{length}x{element.spelling}>"
        fixed = self.code.assign(f"memref.alloca() alignment = 64 : {spelled}")
        name = self.code.assign(f"memref.cast {fixed} : {spelled} to memref<?x{element.spelling}>")
        return Buffer(self.code, name, element, element)


def executable(symbol: str, kernel: Kernel, size_count: int, input_count: int, output_count: int) -> str:
    bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * input_count
    bindings += ["#hal.pipeline.binding<storage_buffer>"] * output_count
    layout = f"#hal.pipeline.layout<constants = {size_count}, bindings = [{', '.join(bindings)}]>"
    workgroup = Workgroup(layout, size_count)
    kernel.write(workgroup)
    body = "\n".join(workgroup.code.lines)
    return f"""hal.executable.source private @{symbol} {{
  hal.executable.export public @{symbol} ordinal(0) layout({layout})
      count(%device: !hal.device, %workgroups: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    hal.return %workgroups, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}() attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
{body}
      return
    }}
  }}
}}"""
