"""What the subcommands of `onnx-prism` do. Results go to stdout, and messages to stderr."""

import sys
from argparse import Namespace
from pathlib import Path

from onnx_prism import api, model_files, npz, runtime
from onnx_prism.cli.status import DONE
from onnx_prism.model import Model
from onnx_prism.model_files import Source
from onnx_prism.runtime import Compiled
from onnx_prism.verification import verifier
from onnx_prism.verification.comparison import Tolerance
from prism_passes.errors import UsageError, printable
from prism_passes.transforms import decompose as decomposition


def decompose(options: Namespace) -> int:
    _check_options(options, writes_module=False)
    source = Source.open(options.model)
    program = source.program()
    replaced = decomposition.decompose(program, ops=options.ops, loss_form=options.loss_form)
    for warning in program.warnings:
        print(warning, file=sys.stderr)
    result = source.export(program)
    if options.verify:
        _verify(options, source, result, options.model)
    for warning in model_files.save(result, options.output):
        print(warning, file=sys.stderr)
    summary = ", ".join(f"{count} {kind}" for kind, count in replaced.items()) or "nothing"
    _say(f"decomposed {summary}; wrote {options.output}")
    return DONE


def verify(options: Namespace) -> int:
    before = Source.open(options.before)
    after = runtime.load(options.after) if _is_module(options.after) else Source.open(options.after).model()
    _verify(options, before, after, options.after)
    return DONE


def compile(options: Namespace) -> int:
    _check_options(options, writes_module=True)
    source = Source.open(options.model)
    compiled = api.compile_source(source, options.device)
    if options.verify:
        _verify(options, source, compiled, options.model)
    compiled.save(options.output)
    _say(f"wrote {options.output}")
    return DONE


def run(options: Namespace) -> int:
    arrays = npz.read(options.inputs) if options.inputs else {}
    compiled = runtime.load(options.file) if _is_module(options.file) else api.compile(options.file)
    results = compiled.run(compiled._feeds_among(arrays))
    outputs = dict(zip(compiled.output_names, results, strict=True))
    if options.output:
        npz.write(options.output, outputs)
        _say(f"wrote {options.output}")
    else:
        for name, array in outputs.items():
            print(f"{printable(name)}: {array.dtype} {[*array.shape]} =", array[()])
    return DONE


def _is_module(path: str) -> bool:
    return Path(path).suffix.lower() != ".onnx" and model_files.format_of(path) == model_files.BINARY


def _check_options(options: Namespace, *, writes_module: bool) -> None:
    """Refuse now what would otherwise show only after the work is done."""
    if not options.verify and any(value is not None for value in (options.inputs, options.rtol, options.atol)):
        raise UsageError("--inputs, --rtol and --atol need --verify")
    if not Path(options.output).parent.is_dir():
        raise UsageError(printable(f"cannot write {options.output}: its folder does not exist"))
    if writes_module and not _is_module(options.output):
        raise UsageError(printable(f"{options.output} is the name of a model; give the module the extension .vmfb"))


def _verify(options: Namespace, before: Source, after: Model | Compiled, after_file: str) -> None:
    report = verifier.verify(before, after, after_file, options.inputs, Tolerance(options.rtol, options.atol))
    print(report, flush=True)
    report.raise_unless_passed()
    print("verified: the results agree")


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
