"""What a compiled module records about itself. The lowering writes it, and the runtime reads it."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from prism_passes.dialect.types import Array, DType

FORMAT_VERSION = 1
ENTRY_FUNCTION = "main"
REFLECTION_KEY = "onnx-prism"
LEDGER_KEY, BATCHES_KEY = "onnx-prism.ledger", "onnx-prism.batches"
"""What each node has to do; and each command buffer's dispatches, as a symbol and the numbers of its nodes."""
POLL_FUNCTION = "onnx_prism.poll"
"""An import that a runtime need not provide. It tells a loop after how many turns to call it again, or 0 to stop."""
PARAMETER_SCOPE = "model"
# IREE wraps the message of a failed check in text of its own.
CHECK_START, CHECK_END = "<onnx-prism>", "</onnx-prism>"
ALIGNMENT = 64
"""Of the memory that IREE uses without a copy."""
DRIVERS = {"cpu": "local-task", "cuda": "cuda", "rocm": "hip", "vulkan": "vulkan", "metal": "metal"}
"""IREE's driver for each device."""


@dataclass(frozen=True)
class Port:
    name: str
    element_type: int
    """ONNX's number for it."""
    shape: list[int | str | None]
    """Sizes, names of sizes that must be equal wherever they appear, or None."""
    needs_alignment: bool = True
    """Whether the code counts on an input that starts at a multiple of `ALIGNMENT`."""


@dataclass(frozen=True)
class Signature:
    inputs: list[Port]
    outputs: list[Port]
    frozen_inputs: list[str]
    """Inputs of the model that were compiled as their default values."""
    narrows_int64: bool
    """Whether the module takes and gives int32 where a port says int64."""
    training: str | None = None
    """A training step's metadata of that name."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Signature":
        fields = json.loads(text)
        return cls(**fields | {side: [Port(**port) for port in fields[side]] for side in ("inputs", "outputs")})


@dataclass(frozen=True)
class Origin:
    """By what and for what a module was compiled."""

    iree_version: str
    device: str
    arch: str
    machine: str | None
    instructions: list[str]


@dataclass(frozen=True)
class Module:
    origin: Origin
    code: Array
    """The bytes of IREE's module, aligned."""
    archive: Array | None
    """The bytes of its parameter archive, if the weights are not in the code."""


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    storage = np.empty(math.prod(shape) * dtype.itemsize + 2 * ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage, -storage.ctypes.data % ALIGNMENT)


def read_aligned(path: Path) -> Array:
    with path.open("rb") as file:
        contents = aligned_empty((path.stat().st_size,), np.dtype(np.uint8))
        return contents[: file.readinto(contents.data)]
