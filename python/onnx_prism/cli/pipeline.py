"""What `onnx-prism-opt` does."""

import re
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from onnx_prism import files, model_files, printing
from onnx_prism.cli import expectations
from onnx_prism.cli.console import Console
from onnx_prism.cli.passes import make_pass
from onnx_prism.cli.status import DONE, MODEL_AT_FAULT
from onnx_prism.model import Model, nodes_in
from onnx_prism.model_files import Source
from onnx_prism.outputs import IR, spare
from prism_passes.dialect import text
from prism_passes.dialect.program import Program
from prism_passes.dialect.verifier import verify
from prism_passes.errors import Diagnostic, ModelError
from prism_passes.transforms.standardize import prepare_for_text

Pass = tuple[str, dict[str, Any]]

_SPLIT_MARKER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_FIRST_BYTE_OF_ONNX = b"\x08"


def run(options: Namespace, passes: Sequence[Pass], console: Console) -> int:
    pipeline, outputs, failed = _Pipeline(options, passes), [], False
    source = _open(options.file)
    if options.output != "-":
        IR.check_name(options.output)
        is_mlir = model_files.format_of(options.file) == model_files.MLIR
        keeps_all = options.largest_constant is None and not options.verify_diagnostics
        spare([None if is_mlir and keeps_all else options.file, *source.data_files()], options.output)
    for part in _parts(source, options.split_input_file):
        output, diagnostics = pipeline.run(part)
        if options.verify_diagnostics:
            comments = part.contents if isinstance(part.contents, str) else ""
            diagnostics = expectations.mismatches(comments, part.file, diagnostics)
        if diagnostics:
            console.fail(str(ModelError(*diagnostics)))
        failed |= any(diagnostic.severity == "error" for diagnostic in diagnostics)
        outputs.append(output)
    printed = "\n// -----\n".join(outputs)
    if options.output == "-":
        console.show(printed.removesuffix("\n"))
    elif not failed:
        files.write_bytes(options.output, printed.encode())
    if options.mlir_timing:
        print(pipeline.timing_report(), file=sys.stderr)
    return MODEL_AT_FAULT if failed else DONE


def _open(file: str) -> Source:
    if file != "-":
        return Source.open(file)
    data = sys.stdin.buffer.read()
    return Source.of_bytes(data, "<stdin>", model_files.BINARY if data[:1] == _FIRST_BYTE_OF_ONNX else model_files.MLIR)


def _parts(source: Source, split: bool) -> Iterator[Source]:
    if isinstance(source.contents, str) and not source.contents.strip():
        raise ModelError.about(source.file, "the file is empty")
    if not split or not isinstance(source.contents, str):
        yield source
        return
    lines_before = 0
    for part in _SPLIT_MARKER.split(source.contents):
        yield Source(source.file, "\n" * lines_before + part)
        lines_before += part.count("\n")


def _has_notes(model: Model) -> bool:
    parts: list[Any] = [model.proto, model.proto.graph, *nodes_in(model.proto)]
    return any(part.doc_string or part.metadata_props for part in parts)


class _Pipeline:
    def __init__(self, options: Namespace, passes: Sequence[Pass]) -> None:
        self._options = options
        also_ops = [name for names in options.also_ops for name in names.split(",")]
        self._passes = [(name, make_pass(name, given, also_ops)) for name, given in passes]
        self._style = text.Style(options.mlir_print_op_generic, options.mlir_print_debuginfo, options.largest_constant)
        self._seconds: dict[str, float] = defaultdict(float)

    def run(self, source: Source) -> tuple[str, Sequence[Diagnostic]]:
        try:
            with self._timed("Parser"):
                program = self._read(source)
            for name, run_pass in self._passes:
                if self._options.mlir_print_ir_before_all:
                    self._dump(f"Before {name}", program)
                with self._timed(name):
                    run_pass(program)
                    verify(program)
                if self._options.mlir_print_ir_after_all:
                    self._dump(f"After {name}", program)
            with self._timed("Output"):
                return self._print(source, program), program.warnings
        except ModelError as error:
            return "", error.diagnostics

    def _read(self, source: Source) -> Program:
        """Text stays as it was written, with onnx-mlir's own operators."""
        if isinstance(source.contents, str):
            program = text.parse(source.contents, source.file)
            verify(program)
        else:
            program = source.program(freeze_defaults=True)
            prepare_for_text(program)
        return program

    def _print(self, source: Source, program: Program) -> str:
        """A model without notes is shown without the names of its inner values, which would only be in the way."""
        is_whole = isinstance(source.contents, Model) and (self._options.output != "-" or _has_notes(source.contents))
        if not is_whole or self._style.largest_constant is not None:
            return text.print_program(program, self._style)
        model = source.export(program)
        if self._passes and model.proto.ir_version >= 4:  # they may have folded the defaults, as constants
            for info in [info for info in model.proto.graph.input if info.name in program.frozen_inputs]:
                model.proto.graph.input.remove(info)
        printed = text.print_program(program, replace(self._style, has_names=True))
        return printing.completed(printed, model, model_files.MLIR, source.file)

    def _dump(self, title: str, program: Program) -> None:
        print(f"// -----// IR Dump {title} //----- //\n{text.print_program(program, self._style)}", file=sys.stderr)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - start

    def timing_report(self) -> str:
        total, rule = sum(self._seconds.values()), f"==={'-' * 73}==="
        rows = [
            f"  {seconds:8.4f} ({seconds / total:6.1%})  {name}"
            for name, seconds in (*self._seconds.items(), ("Total", total))
        ]
        heading = [rule, "... Execution time report ...".center(79).rstrip(), rule]
        summary = [f"  Total Execution Time: {total:.4f} seconds", "", "  ----Wall Time----  ----Name----"]
        return "\n".join([*heading, *summary, *rows])
