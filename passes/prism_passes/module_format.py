"""What a compiled module records about itself. The lowering writes it, and the runtime reads it."""

import json
import zlib
from dataclasses import asdict, dataclass

FORMAT_VERSION = 1
ENTRY_FUNCTION = "main"
REFLECTION_KEY = "onnx-prism"
# IREE wraps the message of a failed check in text of its own.
CHECK_START, CHECK_END = "<onnx-prism>", "</onnx-prism>"
SEAL_BYTES = 12


def seal(contents: memoryview) -> bytes:
    """What follows the module in its file, where IREE does not look. Damaged code would crash, or compute nonsense."""
    return b"prismcrc" + zlib.crc32(contents).to_bytes(4, "little")


@dataclass(frozen=True)
class Port:
    name: str
    element_type: int
    """ONNX's number for it."""
    shape: list[int | str | None]
    """Sizes, names of sizes that must be equal wherever they appear, or None."""
    needs_alignment: bool = True
    """False for an input that only our own kernels read, which may then lie anywhere in memory."""


@dataclass(frozen=True)
class Signature:
    inputs: list[Port]
    outputs: list[Port]
    frozen_inputs: list[str]
    """Inputs of the model that were compiled as their default values."""
    iree_version: str
    format: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Signature | None":
        """None if a later release wrote it."""
        fields = json.loads(text)
        if fields["format"] > FORMAT_VERSION:
            return None
        inputs, outputs = ([Port(**port) for port in fields[side]] for side in ("inputs", "outputs"))
        return cls(inputs, outputs, fields["frozen_inputs"], fields["iree_version"], fields["format"])
