"""Running compiled modules."""

import ctypes
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import iree.runtime as iree
import numpy as np
from iree.runtime.version import VERSION as IREE_VERSION

from onnx_prism import files
from onnx_prism.feeds import check_feed
from prism_passes import module_format
from prism_passes.dialect import types
from prism_passes.dialect.types import Array, DType
from prism_passes.errors import ModelError, first_line, suggestion
from prism_passes.module_format import Port, Signature

_ALIGNMENT = 64
_LARGEST_COPIED_OUTPUT = 2**20
_MOST_POOLED_SHAPES = 2
_FAILED_CHECK = re.compile(f"{module_format.CHECK_START}(.*){module_format.CHECK_END}", re.DOTALL)
_RECOMPILE = "compile the model again with `onnx-prism compile`"


def load(path: files.PathLike) -> "Compiled":
    """Open a module that `Compiled.save` or `onnx-prism compile` wrote. It is native code: load only what you trust."""
    data = memoryview(files.read_bytes(path))
    contents, seal = data[: -module_format.SEAL_BYTES], data[-module_format.SEAL_BYTES :]
    if seal != module_format.seal(contents):
        raise ModelError.about(path, f"this is damaged, or is not a module from onnx-prism; {_RECOMPILE}")
    return Compiled(contents, str(path))


class Compiled:
    """A model compiled to native code. Get one from `compile` or `load`."""

    def __init__(self, contents: bytes | memoryview, file: str) -> None:
        self._file = file
        self._contents = _aligned(np.frombuffer(contents, np.uint8))
        self._lock = threading.Lock()
        self._device = iree.get_driver("local-task").create_default_device(allocators=["caching"])
        self._pooled_shapes: set[object] = set()
        instance = iree.VmInstance()
        try:
            module = iree.VmModule.wrap_buffer(instance, self._contents)
            self._function = module.lookup_function(module_format.ENTRY_FUNCTION)
            self._signature = self._read_signature()
            self._context = iree.VmContext(instance, [iree.create_hal_module(instance, self._device), module])
        except (RuntimeError, ValueError, IndexError, NotImplementedError) as error:
            reason = first_line(str(error).partition("; ")[2] or error, 120)
            raise ModelError.about(file, f"IREE {IREE_VERSION} cannot load this ({reason}); {_RECOMPILE}") from None

    def _read_signature(self) -> Signature:
        recorded = self._function.reflection.get(module_format.REFLECTION_KEY) if self._function else None
        if recorded is None:
            raise ModelError.about(self._file, f"this module was not written by onnx-prism; {_RECOMPILE}")
        if (signature := Signature.from_json(recorded)) is None:
            raise ModelError.about(self._file, f"a newer onnx-prism wrote this module; upgrade, or {_RECOMPILE}")
        return signature

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self._signature.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self._signature.outputs]

    def save(self, path: files.PathLike) -> None:
        with files.replacing(path) as file:
            file.write(self._contents.data)
            file.write(module_format.seal(self._contents.data))

    def run(self, feeds: Mapping[str, Any]) -> list[Array]:
        """The outputs, in the model's order, for arrays by input name."""
        # In a frame of their own, the buffers are dropped before the device that this frame keeps alive.
        return self._invoke(self._checked(feeds))

    def _invoke(self, arrays: Sequence[Array]) -> list[Array]:
        arguments, results = iree.VmVariantList(len(arrays)), iree.VmVariantList(len(self._signature.outputs))
        for array in arrays:
            arguments.push_ref(self._borrow(array))
        try:
            with self._lock:
                self._bound_the_pool(arrays)
                self._context.invoke(self._function, arguments, results)
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            check = _FAILED_CHECK.search(str(error))
            raise ModelError.about(self._file, check[1] if check else f"IREE failed: {first_line(error)}") from None
        outputs: list[Array] = []
        for index, port in enumerate(self._signature.outputs):
            view = results.get_as_object(index, iree.HalBufferView)
            outputs.append(_to_array(self._device, view, types.dtype_of(port.element_type), [*arrays, *outputs]))
        return outputs

    def _bound_the_pool(self, arrays: Sequence[Array]) -> None:
        """The allocator keeps each block that is dropped, for a later call with the same sizes."""
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._pooled_shapes and len(self._pooled_shapes) == _MOST_POOLED_SHAPES:
            self._device.allocator.trim()
            self._pooled_shapes.clear()
        self._pooled_shapes.add(shapes)

    def _feeds_among(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Without the arrays that are not meant as inputs, such as recorded results."""
        meant = {*self.input_names, *self._signature.frozen_inputs}
        return {name: array for name, array in arrays.items() if name in meant}

    def _checked(self, feeds: Mapping[str, Any]) -> list[Array]:
        names = self.input_names
        takes = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
        if not isinstance(feeds, Mapping):
            raise ModelError.about(self._file, f"give the inputs as a dict by name; {takes}")
        for name in feeds.keys() & set(self._signature.frozen_inputs):
            problem = (
                f"input '{name}' was compiled as its default value; to feed it, remove its initializer and recompile"
            )
            raise ModelError.about(self._file, problem)
        for name in feeds.keys() - set(names):
            raise ModelError.about(
                self._file, f"there is no input '{name}'{suggestion(str(name), names) or '; ' + takes}"
            )
        for name in [name for name in names if name not in feeds]:
            raise ModelError.about(self._file, f"input '{name}' is missing; {takes}")
        return [self._checked_array(port, feeds[port.name]) for port in self._signature.inputs]

    def _checked_array(self, port: Port, value: Any) -> Array:
        dtype = types.dtype_of(port.element_type)
        try:
            array = np.asarray(value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ModelError.about(self._file, f"input '{port.name}' is not an array: {first_line(error)}") from None
        check_feed(self._file, port.name, array, dtype, port.shape)
        is_usable = array.dtype == dtype and array.flags.c_contiguous and array.size > 0
        if is_usable and array.ctypes.data % (_ALIGNMENT if port.needs_alignment else dtype.itemsize) == 0:
            return array
        return _aligned(array, dtype)

    def _borrow(self, array: Array) -> Any:
        """The array as an IREE buffer, without a copy. IREE asks for writable memory, but never writes to an input."""
        buffer = self._device.allocator.import_host_allocation(
            _memory_of(array, owner=array), iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT
        )
        return iree.HalBufferView(buffer, array.shape, _element_type(array.dtype)).ref


def _memory_of(array: Array, *, owner: object) -> Any:
    memory = (ctypes.c_char * max(array.nbytes, 1)).from_address(array.ctypes.data)
    memory.owner = owner  # type: ignore[attr-defined]
    return memory


def _element_type(dtype: DType) -> Any:
    family = (
        "BOOL"
        if dtype == types.BOOL
        else "BFLOAT"
        if dtype == types.BFLOAT16
        else "FLOAT"
        if dtype in types.FLOATS
        else "INT"
    )
    return getattr(iree.HalElementType, f"{family}_{dtype.itemsize * 8}")


def _aligned(array: Array, dtype: DType | None = None) -> Array:
    storage = np.empty(array.nbytes + 2 * _ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, dtype or array.dtype, storage, -storage.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def _to_array(device: Any, view: Any, dtype: DType, others: Sequence[Array]) -> Array:
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    mapped = view.map().asarray(view.shape, np.dtype(f"u{dtype.itemsize}"))
    # A tuple drops its items last first, so the block goes back to an allocator that still exists.
    array: Array = np.ndarray(view.shape, dtype, _memory_of(mapped, owner=(device, mapped)))
    # IREE returns one buffer for equal outputs, and for an input that is passed through.
    is_own = array.nbytes > _LARGEST_COPIED_OUTPUT and not any(np.may_share_memory(array, given) for given in others)
    return array if is_own else array.copy()
