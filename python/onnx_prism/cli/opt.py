"""The program `onnx-prism-opt`."""

import argparse
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from onnx_prism import __version__
from onnx_prism.cli import expectations, parsing
from onnx_prism.cli.console import DONE, MODEL_AT_FAULT, Console, exit_status
from onnx_prism.cli.passes import ALIASES, make_pass, options_of
from onnx_prism.io import files, model_files, printing
from onnx_prism.io.files import IR, spare
from onnx_prism.io.model import Model, nodes_in
from onnx_prism.io.model_files import Source
from prism_passes.autodiff.differentiate import Grad
from prism_passes.autodiff.rewrites import noting_changes
from prism_passes.dialect import text
from prism_passes.dialect.program import Program
from prism_passes.dialect.verifier import verify
from prism_passes.errors import Diagnostic, ModelError, UsageError, suggestion
from prism_passes.transforms.passes import PASSES, Pass, PassManager
from prism_passes.transforms.standardize import prepare_for_text

_FLAGS = {
    "split-input-file": "handle each part between `// -----` lines on its own",
    "verify-diagnostics": "succeed only if the diagnostics are those in expected-* comments",
    "mlir-print-ir-before-all": "print the program to standard error before each pass",
    "mlir-print-ir-after-all": "and after each pass",
    "mlir-timing": "print to standard error how long each pass took",
    "mlir-print-op-generic": "print every operation in generic form",
    "mlir-print-debuginfo": "print where in the text each operation comes from",
    "verify-each": "accepted; the program is always verified after each pass",
    "allow-unregistered-dialect": "accepted; only the onnx dialect is ever read",
    "mlir-disable-threading": "accepted; passes always run on one thread",
}
_ELIDE, _ALSO_DECOMPOSE = "mlir-elide-elementsattrs-if-larger", "decompose-op-in-onnx"


def main(arguments: Sequence[str] | None = None) -> int:
    console = Console()

    def run() -> int:
        passes, others = _take_passes(sys.argv[1:] if arguments is None else arguments)
        options = _parser().parse_args(others)
        further_ops = [name for names in options.also_ops for name in names.split(",")]
        return _run(options, [make_pass(name, text, further_ops) for name, text in passes], console)

    return exit_status("onnx-prism-opt", run, console)


def _take_passes(arguments: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """argparse would lose the order of the passes, and take the file after a bare one for its options.

    As in LLVM's programs, a flag may have one dash, and a switch a value.
    """
    passes, others = list[tuple[str, str]](), list[str]()
    known = [*PASSES, *ALIASES, *_FLAGS, _ELIDE, _ALSO_DECOMPOSE, "help", "version"]
    for index, argument in enumerate(arguments):
        if argument == "--":
            return passes, [*others, *arguments[index:]]
        flag, equals, value = argument.partition("=")
        name = ALIASES.get(flag.lstrip("-"), flag.lstrip("-"))
        if not flag.startswith("-") or (name not in known and not flag.startswith("--")):
            others.append(argument)
        elif name in PASSES:
            passes.append((name, value))
        elif name in _FLAGS:
            try:
                others += [f"--{name}"] * parsing.truth(value)
            except argparse.ArgumentTypeError as error:
                raise UsageError(f"--{name}: {error}") from None
        elif name in known:
            others.append(f"--{name}{equals}{value}")
        else:
            hint = suggestion(flag, [f"--{each}" for each in known]) or "; see --help"
            raise UsageError(f"there is no pass or flag {flag}{hint}")
    return passes, others


def _parser() -> argparse.ArgumentParser:
    listing = ""
    for name, kind in sorted(PASSES.items()):
        options = ", ".join(options_of(kind))
        summary = str(kind.__doc__).splitlines()[0] + f" Options: {options}." * bool(options)
        listing += (
            textwrap.fill(
                summary, 118, initial_indent=f"  --{name:25}", subsequent_indent=" " * 29, break_on_hyphens=False
            )
            + "\n"
        )
    parser = argparse.ArgumentParser(
        prog="onnx-prism-opt",
        usage="%(prog)s [--PASS[=options]]... FILE|- [-o FILE] [--split-input-file] [--verify-diagnostics]",
        description="Run passes on a model, in the order given, and print it in the onnx dialect.",
        epilog=f"passes (--decompose is short for --decompose-onnx):\n{listing}\n"
        'example: onnx-prism-opt --decompose-onnx="loss-form=gather" --canonicalize model.onnx',
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="a model; - is standard input")
    parser.add_argument("-o", dest="output", metavar="FILE", default="-", help="default: standard output")
    for flag, summary in _FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=summary)
    parser.add_argument(
        f"--{_ELIDE}",
        dest="largest_constant",
        metavar="N",
        type=parsing.count,
        help="leave out the data of larger constants",
    )
    also = "operators that --decompose-onnx removes as well"
    parser.add_argument(f"--{_ALSO_DECOMPOSE}", dest="also_ops", metavar="A,B", action="append", default=[], help=also)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser


_SPLIT_MARKER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_FIRST_BYTE_OF_ONNX = b"\x08"


def _run(options: Namespace, passes: Sequence[Pass[Any]], console: Console) -> int:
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
    def __init__(self, options: Namespace, passes: Sequence[Pass[Any]]) -> None:
        self._options, self._passes = options, passes
        self._style = text.Style(options.mlir_print_op_generic, options.mlir_print_debuginfo, options.largest_constant)
        before = partial(self._dump, "Before") if options.mlir_print_ir_before_all else None
        after = partial(self._dump, "After") if options.mlir_print_ir_after_all else None
        self._manager = PassManager(before, after, verifies=True)

    def run(self, source: Source) -> tuple[str, Sequence[Diagnostic]]:
        try:
            with self._manager.timing("Parser"):
                program = self._read(source)
            for each in self._passes:
                may_change_gradients = program.is_model and not isinstance(each, Grad)
                with noting_changes(program) if may_change_gradients else nullcontext(), self._manager.active():
                    each.run(program)
            with self._manager.timing("Output"):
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
        if not is_whole or program.is_compiled or self._style.largest_constant is not None:
            return text.print_program(program, self._style)
        model = source.export(program)
        if self._passes and model.proto.ir_version >= 4:  # they may have folded the defaults, as constants
            for info in [info for info in model.proto.graph.input if info.name in program.frozen_inputs]:
                model.proto.graph.input.remove(info)
        printed = text.print_program(program, replace(self._style, has_names=True))
        return printing.completed(printed, model, model_files.MLIR, source.file)

    def _dump(self, when: str, each: Pass[Any], program: Program) -> None:
        print(
            f"// -----// IR Dump {when} {each.name} //----- //\n{text.print_program(program, self._style)}",
            file=sys.stderr,
        )

    def timing_report(self) -> str:
        total, rule = sum(self._manager.seconds.values()), f"==={'-' * 73}==="
        rows = [
            f"  {seconds:8.4f} ({seconds / total:6.1%})  {name}"
            for name, seconds in (*self._manager.seconds.items(), ("Total", total))
        ]
        heading = [rule, "... Execution time report ...".center(79).rstrip(), rule]
        summary = [f"  Total Execution Time: {total:.4f} seconds", "", "  ----Wall Time----  ----Name----"]
        return "\n".join([*heading, *summary, *rows])
