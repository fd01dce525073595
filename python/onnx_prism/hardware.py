"""The devices that modules run on, how arrays get there and back, and how Ctrl-C stops a loop."""

import copy
import ctypes
import functools
import math
import os
import platform
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import iree.runtime as iree
import numpy as np
from iree.runtime._binding import create_hal_driver, disable_leak_checker, parse_flags

from prism_passes.dialect import types
from prism_passes.dialect.types import Array, DType
from prism_passes.errors import Refusal, first_line
from prism_passes.module_format import DRIVERS, POLL_FUNCTION, Origin

IREE_ERRORS = RuntimeError, ValueError, IndexError, NotImplementedError, MemoryError
"""What IREE's status codes become in Python."""
_LARGEST_COPIED_OUTPUT = 2**20
_MOST_POOLED_SHAPES = 2
_FOR_INPUTS = int(iree.MemoryType.DEVICE_LOCAL), int(iree.BufferUsage.DEFAULT)
_MACHINES = {"x86_64": "x86-64", "amd64": "x86-64", "arm64": "aarch64"}
_first_users: dict[str, int] = {}
"""The process that opened each kind of GPU."""
_cpu_drivers: dict[int | None, Any] = {}
_making_a_driver = threading.Lock()
_owners: "weakref.WeakSet[object]" = weakref.WeakSet()


def strand_on_fork(owner: object) -> None:
    """A child has none of IREE's threads. To free what the owner holds now, it would wait for them for ever."""
    _owners.add(owner)


def _after_fork() -> None:
    global _making_a_driver
    if _cpu_drivers or _first_users:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*map(copy.copy, map(vars, _owners)), *_cpu_drivers.values()]))
        disable_leak_checker()
    _cpu_drivers.clear()
    _making_a_driver = threading.Lock()


def thread_flag(threads: int | None) -> str:
    """With 0, IREE takes each physical core, and ties a thread to it."""
    return f"--task_topology_group_count={threads or 0}"


def _cpu_driver(threads: int | None) -> Any:
    """It owns the threads. The one that IREE caches could not be replaced in a forked child."""
    with _making_a_driver:
        if threads not in _cpu_drivers:
            parse_flags(thread_flag(threads))
            _cpu_drivers[threads] = create_hal_driver(DRIVERS["cpu"])
            parse_flags(thread_flag(None))
        return _cpu_drivers[threads]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def hardware_for(origin: Origin, threads: int | None) -> "Cpu | Gpu":
    """Raises `Refusal` where this machine has no such device."""
    if origin.device != "cpu":
        return Gpu(origin.device)
    machine = platform.machine().lower()
    if (machine := _MACHINES.get(machine, machine)) != origin.machine:
        raise Refusal(f"it is for an {origin.machine} processor, and this is {machine}; compile it without --arch")
    return Cpu(threads)


class Cpu:
    """Uses arrays where they lie, and keeps its memory between calls."""

    def __init__(self, threads: int | None) -> None:
        self.device = _cpu_driver(threads).create_default_device(allocators=["caching"])
        self._import = self.device.allocator.import_host_allocation
        strand_on_fork(self)
        self._pooled_shapes: set[object] = set()

    def prepare_for(self, arrays: Sequence[Array]) -> None:
        """The allocator keeps each block that is dropped, for a later call with the same sizes."""
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._pooled_shapes and len(self._pooled_shapes) == _MOST_POOLED_SHAPES:
            self.device.allocator.trim()
            self._pooled_shapes.clear()
        self._pooled_shapes.add(shapes)

    def send(self, array: Array) -> Any:
        """The caller keeps the array alive. IREE asks for writable memory, but never writes to an input."""
        is_plain = array.flags.writeable and array.dtype.kind != "V" and array.size and array.ndim
        memory = array if is_plain else _memory_of(array, owner=array)
        return iree.HalBufferView(self._import(memory, *_FOR_INPUTS), array.shape, _element_type(array.dtype))

    def receive(self, views: Sequence[Any], dtypes: Sequence[DType], inputs: Sequence[Array]) -> list[Array]:
        """The outputs share one block. A small one is copied, lest it hold that; but not the many parts of a cache."""
        arrays = [view.map().asarray(view.shape, _bits_of(dtype)) for view, dtype in zip(views, dtypes, strict=True)]
        counts = Counter(array.shape for array in arrays)
        large = [array for array in arrays if array.nbytes * counts[array.shape] > _LARGEST_COPIED_OUTPUT]
        own = _sharing_no_memory(large, inputs) if large else ()
        return [
            # A tuple drops its items last first, so the block goes back to an allocator that still exists.
            np.ndarray(x.shape, dtype, _memory_of(x, owner=(self, x))) if id(x) in own else x.view(dtype).copy()
            for x, dtype in zip(arrays, dtypes, strict=True)
        ]


def _sharing_no_memory(outputs: Sequence[Array], inputs: Sequence[Array]) -> set[int]:
    """Their ids. IREE returns one buffer for equal outputs, and for an input that is passed through."""
    spans = sorted((start := _address(x), start + x.nbytes, id(x)) for x in (*inputs, *outputs))
    own, reach = set(), 0
    for (start, end, name), following in zip(spans, [*(span[0] for span in spans[1:]), math.inf], strict=True):
        if reach <= start and end <= following:
            own.add(name)
        reach = max(reach, end)
    return own


class Gpu:
    """The driver's first device. Inputs and outputs are copied."""

    def __init__(self, name: str) -> None:
        try:
            if DRIVERS[name] not in iree.HalDriver.query():
                raise RuntimeError("this build of IREE has no driver for it")
            if _first_users.setdefault(name, os.getpid()) != os.getpid():
                raise Refusal(f"a {name} device does not survive a fork; start processes with the method 'spawn'")
            self.device = iree.get_driver(DRIVERS[name]).create_default_device()
            strand_on_fork(self)
        except IREE_ERRORS as error:
            problem = f"it needs a {name} device, and none is available ({reason_of(error)})"
            raise Refusal(f"{problem}; install the GPU's driver, or compile it with --device cpu") from None

    def prepare_for(self, arrays: Sequence[Array]) -> None:
        pass

    def send(self, array: Array) -> Any:
        """Shaders read whole words, and no buffer may be empty."""
        contents = np.zeros(array.nbytes // 4 + 1, np.uint32)
        np.ndarray(array.shape, array.dtype, contents)[...] = array
        buffer = self.device.allocator.allocate_buffer_copy(
            iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, self.device, contents
        )
        return iree.HalBufferView(buffer, array.shape, _element_type(array.dtype))

    def receive(self, views: Sequence[Any], dtypes: Sequence[DType], inputs: Sequence[Array]) -> list[Array]:
        return list(map(self._copied, views, dtypes))

    def _copied(self, view: Any, dtype: DType) -> Array:
        """Through a staging buffer: IREE's own `to_host` fails on Vulkan for want of page alignment."""
        source, usage = view.get_buffer(), iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING_SCOPED
        kind = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE
        staging = self.device.allocator.allocate_buffer(kind, usage, source.byte_length())
        semaphore = self.device.create_semaphore(0)
        before, after = (iree.HalFence.create_at(semaphore, step) for step in range(2))
        self.device.queue_copy(source, staging, before, after)
        after.wait()
        array: Array = staging.map().asarray(view.shape, _bits_of(dtype)).view(dtype).copy()
        return array


def reason_of(error: Exception) -> str:
    """IREE's errors start with a place in its own source, and a status."""
    return first_line(str(error).partition("; ")[2] or error, 120)


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _memory_of(array: Array, *, owner: object) -> Any:
    memory = (ctypes.c_char * max(array.nbytes, 1)).from_address(_address(array))
    memory.owner = owner  # type: ignore[attr-defined]
    return memory


@functools.cache
def _bits_of(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@functools.cache
def _element_type(dtype: DType) -> Any:
    family = {types.BOOL: "BOOL", types.BFLOAT16: "BFLOAT"}.get(dtype, "FLOAT" if dtype in types.FLOATS else "INT")
    return getattr(iree.HalElementType, f"{family}_{dtype.itemsize * 8}")


_SECONDS_BETWEEN_POLLS = 0.05
"""A poll waits for the GIL, which another thread may hold for 5 ms."""
_MOST_TURNS_BETWEEN_POLLS = 256


def polling_module(raised: list[BaseException]) -> Any:
    """For a module to import. What a signal's handler raises during a poll goes into the list."""
    module, function = POLL_FUNCTION.split(".")
    interface = iree.PyModuleInterface(module, lambda _: _polls(raised))
    interface.export(function, "0v_i", next)
    return interface.create()


def _polls(raised: list[BaseException]) -> Iterator[int]:
    """Turns until the next poll, or 0 to stop. Unlike a function, this is inside its `try` as soon as it is entered."""
    turns = 1
    while True:
        try:
            while True:
                start = time.monotonic()
                yield 0 if raised else turns
                affordable = int(turns * _SECONDS_BETWEEN_POLLS / (time.monotonic() - start + 1e-9))
                turns = max(min(affordable, 4 * turns, _MOST_TURNS_BETWEEN_POLLS), 1)
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)
