"""Writing a model, so that at every moment the output and the data file that it names belong together."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from google.protobuf import message
from onnx import TensorProto, numpy_helper

from onnx_prism.io import files, weights_in_place
from onnx_prism.io.model import CHUNK_BYTES, Extent, Model, byte_count, point_at
from onnx_prism.io.model_files import BINARY, MLIR, Source, format_of
from onnx_prism.io.printing import print_model
from onnx_prism.progress import progress
from prism_passes.errors import Error, ModelError, UsageError, printable
from prism_passes.reading import PathLike


def save(model: Model, path: PathLike) -> None:
    """Write the model in the format of the path's extension, and its external data beside it. This edits the model."""
    files.MODEL.check_name(path)
    output, data = Path(path), DataFile(model)
    if not output.is_symlink() and output.resolve() in data.source_files():
        raise UsageError(f"cannot write {path}: it holds the weights of {model.file}; choose another name")
    if data and format_of(path) != MLIR:
        _save_with_data(model, data, output)
    else:
        with files.replacing(path) as file:
            _write(model, output, file)


def data_files_of(output: PathLike) -> tuple[Path, Path]:
    """The final one, and the interim one."""
    return Path(f"{output}.data"), Path(f"{output}.data.interim")


def _write(model: Model, output: Path, file: BinaryIO) -> None:
    try:
        if format_of(output) == BINARY:
            weights_in_place.write(model, file)
        else:
            model.embed(filter(model.is_in_place, model.tensors()))
            file.write(print_model(model, format_of(output), str(output)).encode())
    except (message.EncodeError, ValueError):
        raise ModelError.about(output, "the model passes ONNX's limit of 2 GB even without its weights") from None


def _save_with_data(model: Model, data: DataFile, output: Path) -> None:
    """Two files cannot be replaced at once. So an earlier output first gives way to one with an interim data file."""
    final, interim = data_files_of(output)
    if files.is_stream(output):
        raise UsageError(f"cannot write {output}: the model needs a data file beside it; name a plain file")
    if printable(final.name) != final.name:
        raise UsageError(f"cannot write {output}: a model cannot refer to such a name; choose another")
    with files.drafts(output) as drafts:
        in_place = data.is_all_in(final)
        is_written = in_place or data.equals(final)
        for data_path in [interim] if is_written else [interim, final]:
            _spare_the_input(model, data, output, data_path)
        stages = [interim, final] if not is_written and _depends_on(output, final) else [final]
        for step, data_path in enumerate([] if is_written else stages):
            with drafts.add(data_path, step) as file:
                data.write(file, data_path.name)
        for step, data_path in enumerate(stages):
            data.point_tensors_at(data_path.name, in_place=in_place)
            with drafts.add(output, step) as file:
                _write(model, output, file)
    with suppress(OSError):
        interim.unlink()


def _spare_the_input(model: Model, data: DataFile, output: Path, data_path: Path) -> None:
    """Its files may be replaced only along with the input itself."""
    if model.folder is None or data_path.is_symlink():
        return
    source = model.folder / Path(model.file).name
    if data_path.resolve() in (*data.source_files(), source.resolve()) and source.resolve() != output.resolve():
        raise UsageError(f"cannot write {data_path}: it belongs to {model.file}; choose another name")


def _depends_on(output: Path, data_path: Path) -> bool:
    if not (output.is_file() and data_path.is_file()):
        return False
    try:
        return data_path.resolve() in DataFile(Source.open(output, in_place=True).model()).source_files()
    except Error:  # it is broken already
        return False


LARGEST_EMBEDDED_BYTES = 2 * 10**9
"""Protobuf's limit is 2 GiB, which leaves room for the graph."""
_SMALLEST_MOVED_BYTES = 1024  # runtimes want shapes and axes in the model itself
_PAGE, _CACHE_LINE = 2**16, 64


class DataFile:
    """The model's external tensors, and its own large ones if there are too many for one file."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sources: list[tuple[TensorProto, Extent | None]] = []
        embedded = []
        for tensor in model.tensors():
            if tensor.data_location == TensorProto.EXTERNAL and not model.is_in_place(tensor):
                self._sources.append((tensor, model.extent(tensor)))
            elif tensor.data_type != TensorProto.STRING:
                embedded.append(tensor)
        if sum(map(byte_count, embedded)) > LARGEST_EMBEDDED_BYTES:
            moved = [tensor for tensor in embedded if byte_count(tensor) >= _SMALLEST_MOVED_BYTES]
            self._sources += [(tensor, model.extent(tensor) if model.is_in_place(tensor) else None) for tensor in moved]
        self._pieces: dict[int, Extent | TensorProto] = {}
        self._offsets: dict[Extent | int, int] = {}
        self.size = 0
        self._lay_out()

    def __bool__(self) -> bool:
        return bool(self._sources)

    def _lay_out(self) -> None:
        """Tensors keep their order and alignment, so a file never grows by being saved again."""
        ranks = {path: rank for rank, path in enumerate(self.source_files())}
        extents = dict.fromkeys(extent for _, extent in self._sources if extent)
        for extent in sorted(extents, key=lambda extent: (ranks[extent.path], extent.offset)):
            self._offsets[extent] = self._append(extent, extent.offset, extent.length)
        for index, (tensor, source) in enumerate(self._sources):
            if source is None:
                self._offsets[index] = self._append(tensor, 0, byte_count(tensor))

    def _append(self, piece: Extent | TensorProto, old_offset: int, length: int) -> int:
        if length == 0:
            return self.size
        alignment = _PAGE if length >= 16 * _PAGE else _CACHE_LINE
        offset = self.size + (old_offset - self.size) % alignment
        self._pieces[offset], self.size = piece, offset + length
        return offset

    def source_files(self) -> list[Path]:
        return list(dict.fromkeys(extent.path for _, extent in self._sources if extent))

    def is_all_in(self, path: Path) -> bool:
        """Whether the model's tensors are in that very file already."""
        in_one_file = self.source_files() == [path.resolve()] and not path.is_symlink()
        return in_one_file and all(extent for _, extent in self._sources)

    def equals(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file() or (path.stat().st_size, path.stat().st_nlink) != (self.size, 1):
            return False
        with path.open("rb") as file, progress(f"comparing {path.name}", self.size) as advance:
            for chunk in self._chunks():
                if file.read(len(chunk)) != chunk:
                    return False
                advance(len(chunk))
        return True

    def write(self, file: BinaryIO, name: str) -> None:
        with progress(f"writing {name}", self.size) as advance:
            for chunk in self._chunks():
                if chunk == _zeros():  # a sparse file stays sparse
                    file.seek(len(chunk), io.SEEK_CUR)
                else:
                    file.write(chunk)
                advance(len(chunk))
            file.truncate()

    def point_tensors_at(self, location: str, *, in_place: bool = False) -> None:
        """This edits the model. Tensors that it held itself are then gone, so write the file first."""
        for index, (tensor, extent) in enumerate(self._sources):
            offset = extent.offset if in_place and extent else self._offsets[extent or index]
            point_at(tensor, location, offset, byte_count(tensor))

    def _chunks(self) -> Iterator[bytes]:
        position = 0
        for offset, piece in self._pieces.items():
            yield bytes(offset - position)
            if isinstance(piece, Extent):
                yield from self._model.chunks(piece)
                position = offset + piece.length
            else:
                yield piece.raw_data or numpy_helper.from_array(self._model.array(piece)).raw_data
                position = offset + byte_count(piece)


@functools.cache
def _zeros() -> bytes:
    return bytes(CHUNK_BYTES)
