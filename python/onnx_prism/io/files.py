"""Writing files: under names that tell their contents, never over an input of another kind, and never by halves."""

import mimetypes
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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


_OTHER_FORMATS = (
    *(".irpa", ".npy", ".toml", ".yaml", ".md", ".gz", ".dll", ".dylib", ".lib", ".cpp", ".ll", ".pkl"),
    *(".pt", ".pth", ".safetensors", ".gguf", ".keras", ".ort", ".tflite", ".engine", ".plan", ".trt", ".rknn"),
    *(".dlc", ".mlmodel", ".mlpackage"),
)


@dataclass(frozen=True)
class Kind:
    noun: str
    suffixes: tuple[str, ...]
    takes_unknown_suffixes: bool = True

    def is_name_of(self, path: PathLike) -> bool:
        return Path(path).suffix.lower() in self.suffixes

    def check(self, path: PathLike) -> PathLike:
        """Refuse now what would otherwise show only after the work is done."""
        if path == "-":
            raise UsageError("cannot write this to standard output; give -o the name of a file")
        if Path(path).is_dir():
            raise UsageError(f"cannot write '{path}': it is a folder; give the name of a file")
        if not Path(path).parent.is_dir():
            raise UsageError(f"cannot write {path}: its folder does not exist")
        self.check_name(path)
        return path

    def check_name(self, path: PathLike) -> None:
        suffix = Path(path).suffix.lower()
        if suffix in ("", *self.suffixes) or (is_stream(path) and not os.path.isdir(path)):
            return
        remedy = f"give {self.noun} the extension {self.suffixes[0]}"
        if other := next((kind for kind in (MODEL, MODULE, ARRAYS) if suffix in kind.suffixes), None):
            raise UsageError(f"{path} is the name of {other.noun}; {remedy}")
        # Python's own table, which is the same on every machine.
        is_known = suffix in (*_OTHER_FORMATS, *mimetypes.MimeTypes().types_map[True]) and suffix != ".bin"
        if is_known or not self.takes_unknown_suffixes:
            raise UsageError(f"onnx-prism writes no {suffix} files; {remedy}")


_TEXT_MODELS = ".mlir", ".onnxtext", ".onnxtxt", ".json", ".onnxjson", ".textproto", ".txtpb", ".pbtxt", ".prototxt"
MODEL = Kind("a model", (".onnx", ".pb", *_TEXT_MODELS))
MODULE = Kind("a module", (".vmfb",), takes_unknown_suffixes=False)
ARRAYS = Kind("a file of arrays", (".npz",))
TARGET = Kind("a target", (".toml",), takes_unknown_suffixes=False)
IR = Kind("MLIR's text", (".mlir", ".txt"))


def spare(inputs: Iterable[PathLike | None], *outputs: PathLike) -> None:
    """Links count as the files that they lead to."""
    for given in (path for path in inputs if path is not None and os.path.isfile(path)):
        for output in outputs:
            if os.path.isfile(output) and os.path.samefile(given, output):
                raise UsageError(f"cannot write {output}: that would replace the input {given}; choose another name")
