"""Reading and writing files, with errors that a user can act on and no half-written output."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from prism_passes.errors import UsageError, printable
from prism_passes.reading import PathLike, decode, read_bytes

__all__ = ["PathLike", "decode", "read_bytes", "replacing", "write_bytes"]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    given = Path(path)
    try:
        if given.exists() and not given.is_file():  # /dev/null or a pipe must not be renamed over
            with given.open("wb") as device:
                yield device
            return
        temporary = given.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                yield file
            temporary.replace(given)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(printable(f"cannot write {path}: {error.strerror}")) from None


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
