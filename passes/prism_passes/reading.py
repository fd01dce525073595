"""Reading files, with errors that a user can act on."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import TypeAlias

from prism_passes.errors import ModelError, UsageError

PathLike: TypeAlias = str | os.PathLike[str]

_IMPOSTORS = {
    rb"version https://git-lfs": "this is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    rb"<(!--|(!doctype|\?xml|html|head|body)\b)": "this is a web page; download the raw file instead",
}


def impostor(start: bytes) -> str | None:
    """What a failed download left in the place of a file."""
    text = start[:1024].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    return next((problem for pattern, problem in _IMPOSTORS.items() if re.match(pattern, text)), None)


def read_bytes(path: PathLike) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if problem := impostor(data):
        raise ModelError.about(path, problem)
    return data


def decode(data: bytes, file: PathLike) -> str:
    encoding = json.detect_encoding(data)  # by the byte order mark, or by the zeros in the first characters
    try:
        return data.decode(encoding).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        problem = "this is not text in UTF-8 or UTF-16; check the file's extension, or save it as UTF-8"
        raise ModelError.about(file, problem) from None
