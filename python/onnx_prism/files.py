"""Reading and writing files, with errors that a user can act on and no half-written output."""

import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from prism_passes.errors import UsageError
from prism_passes.reading import PathLike

_STREAM_FOLDERS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


class Drafts:
    """Hidden files beside an output, which take the places of others only when they are published."""

    def __init__(self, output: Path) -> None:
        self._folder = output.parent
        self._prefix = f".onnx-prism-{zlib.crc32(os.fsencode(output.name)):08x}-"
        self._started = time.time()
        self._unpublished: list[tuple[int, Path, Path]] = []

    @contextmanager
    def add(self, destination: Path, step: int = 0) -> Iterator[BinaryIO]:
        draft = self._folder / f"{self._prefix}{secrets.token_hex(8)}.tmp"
        self._unpublished.append((step, draft, destination))
        with draft.open("xb") as file:
            if is_replacement := destination.is_file():
                with suppress(OSError):  # not every file system has modes
                    shutil.copymode(destination, draft)
            yield file
            if is_replacement:  # or a power cut could lose the old file and the new one
                file.flush()
                os.fsync(file.fileno())

    def publish(self) -> None:
        """Step by step, and within a step in the order in which they were added."""
        for _, draft, destination in sorted(self._unpublished, key=lambda entry: entry[0]):
            draft.replace(destination)
        for leftover in self._folder.glob(f"{self._prefix}*.tmp"):  # of a run that was killed
            with suppress(OSError):
                if leftover.stat().st_mtime < self._started:
                    leftover.unlink()

    def discard(self) -> None:
        for _, draft, _ in self._unpublished:
            draft.unlink(missing_ok=True)


@contextmanager
def _explaining_failure(path: PathLike) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def drafts(output: PathLike) -> Iterator[Drafts]:
    """Published once all are whole."""
    added = Drafts(Path(output))
    with _explaining_failure(output):
        try:
            yield added
            added.publish()
        finally:
            added.discard()


def is_stream(path: PathLike) -> bool:
    """Such as a pipe, /dev/null or /dev/stdout, which must not be renamed over."""
    return os.path.exists(path) and (not os.path.isfile(path) or Path(path).parent in _STREAM_FOLDERS)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    if is_stream(path):
        with _explaining_failure(path), open(path, "wb") as stream:
            yield stream
    else:
        with drafts(path) as added, added.add(Path(path)) as file:
            yield file


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
