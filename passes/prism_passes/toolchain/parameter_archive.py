"""Writing IREE's parameter archives (.irpa, version 0). IREE's own writer wants every weight in memory at once."""

import struct
from collections.abc import Callable, Mapping
from typing import BinaryIO

import numpy as np

from prism_passes.dialect.types import Array

_HEADER = struct.Struct("<4sHHQQQ Q QQ QQ QQ 8x")
"""Magic, version, size, next header, flags; the count of entries; the spans of the entries, names and data."""
_ENTRY = struct.Struct("<QIQ QQ QQ Q QQ 4x")
"""Size, kind, flags; the spans of the name and of the metadata; the alignment; the span of the data."""
_HEADER_BYTES, _ENTRY_BYTES = _HEADER.size - 8, _ENTRY.size - 4  # without their padding
_DATA_ENTRY = 2
_ALIGNMENT = 64


def write(file: BinaryIO, weights: Mapping[str, Callable[[], Array]]) -> dict[str, tuple[int, int]]:
    """Loads one weight at a time. Returns the offset and the length of each in the file."""
    names = "".join(weights).encode("ascii")
    names_start = _HEADER.size + _ENTRY.size * len(weights)
    data_start = end = _aligned(names_start + len(names))
    entries, spans, name_offset = [], {}, 0
    for name, load in weights.items():
        file.seek(end)
        length = file.write(np.ascontiguousarray(load()).reshape(-1).view(np.uint8).data)
        place = name_offset, len(name), 0, 0, _ALIGNMENT, end - data_start, length
        entries.append(_ENTRY.pack(_ENTRY_BYTES, _DATA_ENTRY, 0, *place))
        spans[name], end, name_offset = (end, length), _aligned(end + length), name_offset + len(name)
    segments = _HEADER.size, names_start - _HEADER.size, names_start, len(names), data_start, end - data_start
    file.seek(0)
    file.write(b"".join([_HEADER.pack(b"IRPA", 0, 0, _HEADER_BYTES, 0, 0, len(weights), *segments), *entries, names]))
    file.truncate(end)
    return spans


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
