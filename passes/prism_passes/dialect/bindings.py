"""What MLIR's Python bindings lack, or do too slowly."""

import ctypes
import sys
from types import ModuleType
from typing import TypeAlias

from iree.compiler import ir

from prism_passes.errors import Place

# Without a module of this name, the bindings retry its import for every operation they hand out.
sys.modules.setdefault("iree.compiler.dialects.onnx", ModuleType("onnx"))

Value: TypeAlias = ir.Value


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(operation: ir.Operation) -> int:
    """An operation's identity. Its hash will not do: that changes with its operands and attributes."""
    return int(_capsule_pointer(operation._CAPIPtr, b"iree.compiler.ir.Operation._CAPIPtr"))


def new_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=["func"])
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    return context


def place_of(location: ir.Location, file: str) -> Place:
    if location.typeid == ir.FileLineColLoc.static_typeid:
        location = ir.FileLineColLoc(location)
        return Place(file, location.start_line, location.start_col)
    return Place(file)
