"""Which names an output may have: one that tells its contents, and that no input of another kind has."""

import mimetypes
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onnx_prism import files
from prism_passes.errors import UsageError
from prism_passes.reading import PathLike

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

    def check_name(self, path: PathLike) -> None:
        suffix = Path(path).suffix.lower()
        if suffix in ("", *self.suffixes) or (files.is_stream(path) and not os.path.isdir(path)):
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
IR = Kind("MLIR's text", (".mlir", ".txt"))


def spare(inputs: Iterable[PathLike | None], *outputs: PathLike) -> None:
    """Links count as the files that they lead to."""
    for given in (path for path in inputs if path is not None and os.path.isfile(path)):
        for output in outputs:
            if os.path.isfile(output) and os.path.samefile(given, output):
                raise UsageError(f"cannot write {output}: that would replace the input {given}; choose another name")
