"""A compiled module in its file, and the parameter archive beside it.

The file ends with a record in JSON, its length, a mark, and a CRC-32 of all that came before: damaged code would crash,
or compute nonsense. IREE does not look there, and the record can be read whichever IREE wrote the module.
"""

import json
import struct
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnx_prism.io import files
from onnx_prism.progress import progress
from prism_passes import reading
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, UsageError, printable
from prism_passes.module_format import FORMAT_VERSION, Module, Origin, read_aligned
from prism_passes.reading import PathLike

RECOMPILE = "compile the model again with `onnx-prism compile`"
_END = struct.Struct("<I8sI")
_MARK = b"prismcrc"
_CHUNK_BYTES = 2**24


def archive_of(path: PathLike) -> Path:
    return Path(f"{path}.irpa")


def write(module: Module, path: PathLike) -> None:
    """Neither file is replaced until both are whole. Should only one be, the archive's checksum tells."""
    files.MODULE.check_name(path)
    if module.archive is None:
        with files.replacing(path) as file:
            _write_code(file, module, path, None)
        return
    if files.is_stream(path):
        raise UsageError(printable(f"cannot write {path}: the module needs an archive beside it; name a plain file"))
    with files.drafts(path) as drafts:
        with drafts.add(archive_of(path)) as file:
            checksum = _checksum(module.archive, f"writing {archive_of(path).name}", file)
        with drafts.add(Path(path)) as file:
            _write_code(file, module, path, checksum)


def _write_code(file: BinaryIO, module: Module, path: PathLike, archive_checksum: int | None) -> None:
    record = json.dumps({"format": FORMAT_VERSION, "archive": archive_checksum, **asdict(module.origin)}).encode()
    checksum = zlib.crc32(record, _checksum(module.code, f"writing {Path(path).name}", file))
    file.write(record + _END.pack(len(record), _MARK, checksum))


def read(path: PathLike) -> Module:
    code, record = _unsealed(path)
    if (version := record.pop("format")) > FORMAT_VERSION:
        problem = f"a newer onnx-prism wrote this module, in format {version}, and this one reads {FORMAT_VERSION}"
        raise ModelError.about(path, f"{problem}; upgrade, or {RECOMPILE}")
    checksum = record.pop("archive")
    return Module(Origin(**record), code, None if checksum is None else _archive(path, checksum))


def _unsealed(path: PathLike) -> tuple[Array, dict[str, Any]]:
    try:
        contents = read_aligned(Path(path))
    except OSError as error:
        raise UsageError(printable(f"cannot read {path}: {error.strerror}")) from None
    length, mark, checksum = _END.unpack(contents[-_END.size :].tobytes().rjust(_END.size))
    sealed = contents[: -_END.size]
    if mark != _MARK or not 0 < length < len(sealed) or checksum != _checksum(sealed, f"checking {Path(path).name}"):
        problem = f"this is damaged, or is not a module from onnx-prism; {RECOMPILE}"
        raise ModelError.about(path, reading.impostor(contents[:1024].tobytes()) or problem)
    return sealed[:-length], json.loads(sealed[-length:].tobytes())


def _archive(module_path: PathLike, checksum: int) -> Array:
    path = archive_of(module_path)
    try:
        contents = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        problem = f"its weights belong in {path}, which cannot be read ({error.strerror}); copy that file beside it"
        raise ModelError.about(module_path, problem) from None
    if _checksum(contents, f"checking {path.name}") != checksum:
        raise ModelError.about(module_path, f"{path} is damaged, or holds another module's weights; {RECOMPILE}")
    return contents


def _checksum(contents: Array, activity: str, copy: BinaryIO | None = None) -> int:
    checksum = 0
    with progress(activity, len(contents)) as advance:
        for start in range(0, len(contents), _CHUNK_BYTES):
            chunk = contents[start : start + _CHUNK_BYTES].data
            checksum = zlib.crc32(chunk, checksum)
            advance(copy.write(chunk) if copy else len(chunk))
    return checksum
