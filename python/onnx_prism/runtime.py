"""Running compiled modules."""

import os
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import iree.runtime as iree
import numpy as np
from iree.runtime.version import VERSION as IREE_VERSION

from onnx_prism.hardware import IREE_ERRORS, hardware_for, polling_module, reason_of, strand_on_fork
from onnx_prism.io import module_files
from onnx_prism.io.module_files import RECOMPILE
from prism_passes import module_format
from prism_passes.dialect import types
from prism_passes.dialect.types import INT32, INT64, Array, DType, TensorType
from prism_passes.errors import ModelError, Refusal, UsageError, first_line, suggestion
from prism_passes.module_format import Module, Port, Signature
from prism_passes.reading import PathLike

_MOST_THREADS = 64
"""IREE has no more."""
_FAILED_CHECK = re.compile(f"{module_format.CHECK_START}(.*){module_format.CHECK_END}", re.DOTALL)


def load(path: PathLike, *, threads: int | None = None) -> "Compiled":
    """Open a module that `Compiled.save` or `onnx-prism compile` wrote. It is native code: load only what you trust.

    On a CPU it runs on so many `threads`, or else on all cores.
    """
    compiled = Compiled(module_files.read(path), str(path), threads)
    compiled._start()
    return compiled


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and (
        isinstance(threads, bool) or not isinstance(threads, Integral) or not 0 < threads <= _MOST_THREADS
    ):
        raise UsageError(f"threads is {threads!r}, but must be a whole number from 1 to {_MOST_THREADS}")
    return threads and int(threads)


def _why_it_failed(error: Exception) -> str:
    if check := _FAILED_CHECK.search(str(error)):
        return check[1]
    if wanted := re.search(r"RESOURCE_EXHAUSTED.*buffer of length (\d+)", str(error)):
        return f"there is no memory for a tensor of {int(wanted[1]):,} bytes; check the inputs that give its shape"
    if "empty buffer range" in str(error):
        return "a tensor is empty, and Vulkan cannot compute with that; compile the model with --device cpu"
    return f"IREE failed: {first_line(error)}"


class Compiled:
    """A model compiled to native code. Get one from `compile` or `load`."""

    def __init__(self, module: Module, file: str, threads: int | None = None) -> None:
        self._file, self._threads = file, checked_threads(threads)
        self._module = module
        self._instance = iree.VmInstance()
        self._process, self._lock, self._context = os.getpid(), threading.Lock(), None
        self._interrupts: list[BaseException] = []
        strand_on_fork(self)
        try:
            self._code = iree.VmModule.wrap_buffer(self._instance, module.code)
        except IREE_ERRORS as error:
            raise self._load_error(error) from None
        self._function = self._code.lookup_function(module_format.ENTRY_FUNCTION)
        self._signature = Signature.from_json(self._function.reflection[module_format.REFLECTION_KEY])
        self._output_types = [types.dtype_of(port.element_type) for port in self._signature.outputs]
        self._names = frozenset(self.input_names)
        self._taken_as_it_is: dict[str, object] = {}
        """For each input, the type and the shape that it last had, if it needed no conversion."""

    def _start(self) -> Any:
        """Not before it is needed: a module for another machine can still be saved."""
        if self._process != os.getpid():  # a forked child starts afresh
            self._process, self._lock, self._context = os.getpid(), threading.Lock(), None
        with self._lock:
            if self._context is None:
                try:
                    self._hardware = hardware_for(self._module.origin, self._threads)
                    self._context = iree.VmContext(self._instance, [*self._imports(), self._code])
                except Refusal as refusal:
                    raise ModelError.about(self._file, str(refusal)) from None
                except IREE_ERRORS as error:
                    raise self._load_error(error) from None
            return self._context

    def _imports(self) -> list[Any]:
        imports = [iree.create_hal_module(self._instance, self._hardware.device), polling_module(self._interrupts)]
        if self._module.archive is not None:
            index = iree.ParameterIndex()
            index.load_from_file_handle(iree.FileHandle.wrap_memory(self._module.archive), "irpa")
            provider = index.create_provider(scope=module_format.PARAMETER_SCOPE)
            imports.append(iree.create_io_parameters_module(self._instance, provider))
        return imports

    def _load_error(self, error: Exception) -> ModelError:
        origin = self._module.origin
        if check := _FAILED_CHECK.search(str(error)):
            return ModelError.about(self._file, check[1])
        if origin.iree_version != IREE_VERSION:
            problem = f"IREE {origin.iree_version} compiled this, and IREE {IREE_VERSION} cannot load it"
        else:
            problem = f"this is for {origin.device} ({origin.arch}), and IREE cannot load it here"
        return ModelError.about(self._file, f"{problem} ({reason_of(error)}); {RECOMPILE}")

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self._signature.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self._signature.outputs]

    def save(self, path: PathLike) -> None:
        """Weights of over 2 GB go into a second file, which has ".irpa" added to the name."""
        module_files.write(self._module, path)

    def run(self, feeds: Mapping[str, Any]) -> list[Array]:
        """The outputs, in the model's order, for arrays by input name."""
        # In a frame of their own, the buffers are dropped before the device that this frame keeps alive.
        return self._invoke(self._checked(feeds))

    def _invoke(self, arrays: Sequence[Array]) -> list[Array]:
        context, hardware, signature = self._start(), self._hardware, self._signature
        arguments, results = iree.VmVariantList(len(arrays)), iree.VmVariantList(len(signature.outputs))
        try:
            for array in arrays:
                arguments.push_ref(hardware.send(array).ref)
            with self._lock:
                hardware.prepare_for(arrays)
                try:
                    context.invoke(self._function, arguments, results)
                finally:
                    if self._interrupts:
                        raise self._interrupts.pop() from None
            views = [results.get_as_object(index, iree.HalBufferView) for index in range(len(signature.outputs))]
            pairs = [
                (view, dtype) for view, dtype in zip(views, self._output_types, strict=True) if 0 not in view.shape
            ]
            stored = [INT32 if signature.narrows_int64 and dtype == INT64 else dtype for _, dtype in pairs]
            received = iter(hardware.receive([view for view, _ in pairs], stored, arrays))
        except IREE_ERRORS as error:
            raise ModelError.about(self._file, _why_it_failed(error)) from None
        return [
            np.empty(view.shape, dtype) if 0 in view.shape else next(received).astype(dtype, copy=False)
            for view, dtype in zip(views, self._output_types, strict=True)
        ]

    def _input_types(self) -> dict[str, TensorType]:
        return {
            port.name: TensorType(
                types.dtype_of(port.element_type), tuple(size if isinstance(size, int) else None for size in port.shape)
            )
            for port in self._signature.inputs
        }

    def _feeds_among(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Without the arrays that are not meant as inputs, such as recorded results."""
        meant = {*self.input_names, *self._signature.frozen_inputs}
        return {name: array for name, array in arrays.items() if name in meant}

    def _checked(self, feeds: Mapping[str, Any]) -> list[Array]:
        if type(feeds) is not dict or feeds.keys() != self._names:
            self._check_names(feeds)
        return [self._checked_array(port, feeds[port.name]) for port in self._signature.inputs]

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        names = self.input_names
        if not isinstance(feeds, Mapping):
            takes = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
            raise ModelError.about(self._file, f"give the inputs as a dict by name; {takes}")
        for name in feeds.keys() & set(self._signature.frozen_inputs):
            problem = f"input '{name}' was compiled as its default value"
            raise ModelError.about(self._file, f"{problem}; to feed it, remove its initializer and recompile")
        check_names(self._file, feeds, names)

    def _checked_array(self, port: Port, value: Any) -> Array:
        is_laid_out = type(value) is np.ndarray and value.flags.carray
        if is_laid_out and self._taken_as_it_is.get(port.name) == (value.dtype, value.shape):
            return value  # type: ignore[no-any-return]
        dtype = types.dtype_of(port.element_type)
        try:
            array = np.asarray(value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ModelError.about(self._file, f"input '{port.name}' is not an array: {first_line(error)}") from None
        check_feed(self._file, port.name, array, dtype, port.shape)
        if dtype == INT64 and self._signature.narrows_int64:
            return self._narrowed(port.name, array)
        is_usable = array.dtype == dtype and array.flags.c_contiguous and array.size > 0
        if is_usable and array.ctypes.data % (module_format.ALIGNMENT if port.needs_alignment else dtype.itemsize) == 0:
            self._taken_as_it_is[port.name] = None if port.needs_alignment else (dtype, array.shape)
            return array
        copy = module_format.aligned_empty(array.shape, dtype)
        copy[...] = array
        return copy

    def _narrowed(self, name: str, array: Array) -> Array:
        narrow = array.astype(INT32)
        if (lost := array[narrow != array]).size:
            problem = f"input '{name}' holds {lost[0]}, but this device computes int64 in 32 bits"
            raise ModelError.about(self._file, f"{problem}; choose another --device or --arch")
        return narrow


def check_feed(file: str, name: str, array: Array, dtype: DType, shape: Sequence[int | str | None] | None) -> None:
    """Either byte order will do. Sizes that are not numbers match any."""
    if dtype not in (array.dtype, array.dtype.newbyteorder()):
        raise ModelError.about(file, f"input '{name}' is {array.dtype}; convert it to {dtype}")
    if shape is None:
        return
    pairs = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(isinstance(size, int) and size != given for size, given in pairs):
        expected = ", ".join("?" if size is None else str(size) for size in shape)
        raise ModelError.about(file, f"input '{name}' has shape {[*array.shape]}, but must be [{expected}]")


def check_names(file: str, given: Collection[str], needed: Collection[str]) -> None:
    takes = f"the model takes {', '.join(map(repr, needed)) or 'no inputs'}"
    for name in given:
        if name not in needed:
            raise ModelError.about(file, f"there is no input '{name}'{suggestion(str(name), needed) or '; ' + takes}")
    for name in needed:
        if name not in given:
            raise ModelError.about(file, f"input '{name}' is missing; {takes}")
