"""What `onnx-prism-opt` does."""

import functools
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx_prism import files, model_files
from onnx_prism.cli import expectations
from onnx_prism.cli.status import DONE, MODEL_AT_FAULT
from onnx_prism.model_files import Source
from prism_passes.dialect.program import Program
from prism_passes.dialect.text import print_program
from prism_passes.dialect.verifier import verify
from prism_passes.errors import Diagnostic, ModelError, UsageError
from prism_passes.transforms.canonicalize import canonicalize
from prism_passes.transforms.decompose import Request, decompose
from prism_passes.transforms.recompose import recompose
from prism_passes.transforms.shape_inference import infer_shapes

_Passes = Sequence[tuple[str, Mapping[str, str]]]


def _recompose(program: Program, ops: str | None = None, explain: str = "false") -> None:
    if explain not in ("true", "false"):
        raise UsageError(f"--recompose-onnx's explain is '{explain}', but must be true or false")
    recompose(program, None if ops is None else ops.split(","), explain=explain == "true")


_PASSES: dict[str, Callable[..., object]] = {
    "decompose-onnx": lambda program, **options: decompose(program, Request.of(**options)),
    "recompose-onnx": _recompose,
    "shape-inference": functools.partial(infer_shapes, strict=True),
    "canonicalize": canonicalize,
}
_SPLIT_MARKER = re.compile(r"^// -----[ \t]*$", re.MULTILINE)
_FIRST_BYTE_OF_ONNX = b"\x08"


def run(options: Namespace, passes: _Passes) -> int:
    outputs, failed = [], False
    for part in _parts(_open(options.file), options.split_input_file):
        output, diagnostics = _run_passes(part, passes)
        if options.verify_diagnostics:
            comments = part.contents if isinstance(part.contents, str) else ""
            diagnostics = expectations.mismatches(comments, part.file, diagnostics)
        for diagnostic in diagnostics:
            print(diagnostic, file=sys.stderr)
            failed |= diagnostic.severity == "error"
        outputs.append(output)
    text = "\n// -----\n".join(outputs)
    if options.output == "-":
        sys.stdout.write(text)
    elif not failed:
        files.write_bytes(options.output, text.encode())
    return MODEL_AT_FAULT if failed else DONE


def _open(file: str) -> Source:
    if file != "-":
        return Source.open(file)
    data = sys.stdin.buffer.read()
    return Source.of_bytes(data, "<stdin>", model_files.BINARY if data[:1] == _FIRST_BYTE_OF_ONNX else model_files.MLIR)


def _parts(source: Source, split: bool) -> Iterator[Source]:
    if not split or not isinstance(source.contents, str):
        yield source
        return
    lines_before = 0
    for part in _SPLIT_MARKER.split(source.contents):
        yield Source(source.file, "\n" * lines_before + part)
        lines_before += part.count("\n")


def _run_passes(source: Source, passes: _Passes) -> tuple[str, Sequence[Diagnostic]]:
    try:
        program = source.program(freeze_defaults=True)
        for name, options in passes:
            _PASSES[name](program, **options)
            verify(program)
        return print_program(program), program.warnings
    except ModelError as error:
        return "", error.diagnostics
