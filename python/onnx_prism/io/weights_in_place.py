"""Leaving the large initializers of a binary model in its file, as if that were their data file.

Protobuf can only read and write a message whole, which takes three or four times its size in memory.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from onnx_prism.io.model import Extent, Model, byte_count, point_at

SMALLEST_BYTES = 2**16
_INITIALIZERS = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = (TensorProto.RAW_DATA_FIELD_NUMBER,)
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_LARGEST_MESSAGE = 2**31 - 1

_Buffer: TypeAlias = bytes | mmap.mmap
_Pieces: TypeAlias = list[bytes | Extent]


def read(path: Path) -> ModelProto | None:
    """None for a file that is small, a stream, or malformed: reading it whole will tell why."""
    with suppress(DecodeError, LookupError, OSError, ValueError):
        if path.is_file() and not path.is_relative_to("/dev") and path.stat().st_size > SMALLEST_BYTES:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                pieces = _spliced(data, slice(0, len(data)), _INITIALIZERS, lambda span: _reference(data, span, path))
            return ModelProto.FromString(_joined(pieces))
    return None


def _reference(data: _Buffer, span: slice, path: Path) -> _Pieces:
    raw = [(whole, content) for number, whole, content in _delimited_fields(data, span) if number in _RAW_DATA]
    if len(raw) == 1:
        whole, content = raw[0]
        tensor = TensorProto.FromString(data[span.start : whole.start] + data[whole.stop : span.stop])
        if SMALLEST_BYTES <= content.stop - content.start == byte_count(tensor) and not tensor.data_location:
            point_at(tensor, path.name, content.start, byte_count(tensor))
            return [tensor.SerializeToString()]
    return [data[span]]


def write(model: Model, file: BinaryIO) -> None:
    """The bytes that protobuf would give if the model held its weights."""
    model.embed([tensor for tensor in model.inner_tensors() if model.is_in_place(tensor)])
    data = model.proto.SerializeToString()
    pieces: _Pieces = [data]
    if any(map(model.is_in_place, model.proto.graph.initializer)):
        pieces = _spliced(data, slice(0, len(data)), _INITIALIZERS, lambda span: _with_contents(data[span], model))
    if _size(pieces) > _LARGEST_MESSAGE:
        raise ValueError
    for piece in pieces:
        file.writelines(model.chunks(piece) if isinstance(piece, Extent) else [piece])


def _with_contents(data: bytes, model: Model) -> _Pieces:
    if not model.is_in_place(tensor := TensorProto.FromString(data)):
        return [data]
    extent, tensor.raw_data = model.extent(tensor), b""
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    data = tensor.SerializeToString()
    return _spliced(data, slice(0, len(data)), _RAW_DATA, lambda _: [extent])


def _spliced(data: _Buffer, span: slice, path: Sequence[int], replacement: Callable[[slice], _Pieces]) -> _Pieces:
    """A message, with other contents for the fields at the end of a path of field numbers."""
    pieces: _Pieces = []
    copied = span.start
    for number, whole, content in _delimited_fields(data, span):
        if number == path[0]:
            inner = _spliced(data, content, path[1:], replacement) if path[1:] else replacement(content)
            pieces += [data[copied : whole.start], _varint(number << 3 | _DELIMITED) + _varint(_size(inner)), *inner]
            copied = whole.stop
    return [*pieces, data[copied : span.stop]]


def _delimited_fields(data: _Buffer, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """The number of each, where it lies, and where its contents do."""
    position = span.start
    while (start := position) < span.stop:
        key, position = _read_varint(data, position)
        if key & 7 in (_VARINT, _DELIMITED):
            length, position = _read_varint(data, position)
        content = position
        position += 0 if key & 7 == _VARINT else length if key & 7 == _DELIMITED else _FIXED_SIZES[key & 7]
        if position > span.stop or key < 8:
            raise DecodeError
        if key & 7 == _DELIMITED:
            yield key >> 3, slice(start, position), slice(content, position)


def _read_varint(data: _Buffer, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise DecodeError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _size(pieces: _Pieces) -> int:
    return sum(piece.length if isinstance(piece, Extent) else len(piece) for piece in pieces)


def _joined(pieces: _Pieces) -> bytes:
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))
