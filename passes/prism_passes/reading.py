"""Reading files, with errors that a user can act on."""

import codecs
import os
from pathlib import Path
from typing import TypeAlias

from prism_passes.errors import ModelError, UsageError, printable

PathLike: TypeAlias = str | os.PathLike[str]

_NOT_MODELS = {
    b"version https://git-lfs": "this is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    b"<!doctype": "this is a web page; download the raw file instead",
    b"<html": "this is a web page; download the raw file instead",
}


def read_bytes(path: PathLike) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(printable(f"cannot read {path}: {error.strerror}")) from None
    for start, problem in _NOT_MODELS.items():
        if data[:64].lstrip().lower().startswith(start):
            raise ModelError.about(path, problem)
    return data


def decode(data: bytes, file: PathLike) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ModelError.about(file, "this is not text in UTF-8 or UTF-16; check the file's extension") from None
