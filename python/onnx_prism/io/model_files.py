"""Models in their file formats: binary ONNX, ONNX's text formats, and .mlir."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf import json_format, message, text_format
from onnx import ModelProto, serialization

from onnx_prism.io import amendments, weights_in_place
from onnx_prism.io.exporter import export_program
from onnx_prism.io.importer import import_model
from onnx_prism.io.model import Model
from prism_passes.dialect import text
from prism_passes.dialect.program import Program
from prism_passes.dialect.verifier import verify
from prism_passes.errors import ModelError, Place, UsageError, first_line
from prism_passes.reading import PathLike, decode, read_bytes
from prism_passes.transforms.ports import Specialize
from prism_passes.transforms.standardize import standardize

ModelLike: TypeAlias = ModelProto | PathLike

MLIR, BINARY, ONNX_TEXT = "mlir", "protobuf", "onnxtxt"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08]")
_STRING_COMMENT_OR_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|((?:\w|[^\s\x00-\x7f])+)|(\xa0)')
_PARSE_ERRORS = (message.DecodeError, onnx.parser.ParseError, text_format.ParseError, json_format.ParseError)


def known_format(path: PathLike) -> str | None:
    suffix = Path(path).suffix.lower()
    return MLIR if suffix == ".mlir" else serialization.registry.get_format_from_file_extension(suffix)


def format_of(path: PathLike) -> str:
    return known_format(path) or BINARY


@dataclass(frozen=True)
class Source:
    """A model as it was given: as ONNX, or as the text of the dialect."""

    file: str
    contents: Model | str

    @classmethod
    def open(cls, model: ModelLike, *, in_place: bool = False) -> "Source":
        """With `in_place`, large weights are read when they are needed, so the file must stay as it is until then."""
        if isinstance(model, ModelProto):
            return cls("model", Model(model, "model").with_every_import())
        if not isinstance(model, str | os.PathLike):
            raise UsageError(f"a model is an onnx.ModelProto or a path, not {type(model).__name__}")
        if in_place and format_of(model) == BINARY and (proto := weights_in_place.read(Path(model))):
            return cls(str(model), Model(proto, str(model), Path(model).parent).with_every_import())
        return cls.of_bytes(read_bytes(model), str(model), format_of(model))

    @classmethod
    def of_bytes(cls, data: bytes, file: str, file_format: str) -> "Source":
        if file_format == MLIR:
            source = cls(file, decode(data, file))
            if not amendments.are_in(str(source.contents)):
                return source
            proto = source.model().proto
        else:
            proto = _parse(data, file, file_format)
        if file_format in (MLIR, ONNX_TEXT):
            amendments.apply(decode(data, file), proto, file)
        return cls(file, Model(proto, file, Path(file).parent).with_every_import())

    def program(self, *, freeze_defaults: bool = False) -> Program:
        """A new, verified program. With `freeze_defaults`, an input that has an initializer becomes a constant."""
        if isinstance(self.contents, str):
            program = text.parse(self.contents, self.file)
        else:
            program = import_model(self.contents, freeze_defaults=freeze_defaults)
        verify(program)
        if isinstance(self.contents, str) and (obstacles := standardize(program)):
            raise ModelError(*obstacles)
        return program

    def export(self, program: Program) -> Model:
        """A program that was read from this source, as ONNX."""
        if isinstance(self.contents, str):
            return Model(export_program(program, None), self.file)
        return Model(export_program(program, self.contents.proto), self.file, self.contents.folder)

    def specialized(self, specialization: Specialize) -> "Source":
        if not specialization:
            return self
        specialization.run(program := self.program())
        return Source(self.file, self.export(program))

    def data_files(self) -> set[Path]:
        return set() if isinstance(self.contents, str) else self.contents.data_files()

    def model(self) -> Model:
        return self.export(self.program()) if isinstance(self.contents, str) else self.contents


def _parse(data: bytes, file: str, file_format: str) -> ModelProto:
    if not data or data.isspace():
        raise ModelError.about(file, "the file is empty; export or download the model again")
    if file.lower().endswith(".vmfb"):
        raise ModelError.about(file, "this is a compiled module; give the model that it was compiled from")
    if data.startswith((b"PK\x03\x04", *_PICKLES)):
        raise ModelError.about(file, "this is a zip archive or a PyTorch checkpoint; export it with torch.onnx.export")
    try:
        if file_format == ONNX_TEXT:  # its serializer warns, and silencing that is not safe among threads
            return onnx.parser.parse_model(_with_quoted_names(decode(data, file)))
        contents = data if file_format == BINARY else decode(data, file)
        return serialization.registry.get(file_format).deserialize_proto(contents, ModelProto())
    except _PARSE_ERRORS as error:
        if file_format == BINARY:
            raise ModelError.about(file, _why_not_binary(data)) from None
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        position = re.search(r"line:? (\d+) column:? (\d+)|^(\d+):(\d+)", reason)
        place = Place(file, *(int(number) for number in position.groups() if number)) if position else Place(file)
        raise ModelError.at(place, first_line(reason.strip().splitlines()[-1])) from None


def _with_quoted_names(text: str) -> str:
    """ONNX's parser takes a name that is not ASCII only in quotes, and no no-break space."""

    def respell(match: re.Match[str]) -> str:
        word, space = match.groups()
        return " " if space else f'"{word}"' if word and not word.isascii() else match[0]

    return text if text.isascii() else _STRING_COMMENT_OR_WORD.sub(respell, text)


def _why_not_binary(data: bytes) -> str:
    if data[8:10] == b'{"':
        return "this is a safetensors file, which holds only weights; export the model to ONNX"
    if not _CONTROL_CHARACTER.search(data):
        return "this is text, not an ONNX model in binary; if it is a model, name it .onnxtext, .json or .mlir"
    return "this is not an ONNX model, or it is truncated; get the file again"
