"""What the subcommands of `onnx-prism` do. Results go to stdout, and messages to stderr."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from onnx_prism import api, files, model_files, npz, report, runtime, saving
from onnx_prism.cli.status import DONE, MODEL_AT_FAULT
from onnx_prism.model import Model
from onnx_prism.model_files import Source
from onnx_prism.module_files import archive_of
from onnx_prism.runtime import Compiled
from onnx_prism.training import api as training
from onnx_prism.verification import verifier
from onnx_prism.verification.comparison import Tolerance
from prism_passes.dialect.caching import fewer_collections
from prism_passes.errors import UsageError, printable
from prism_passes.transforms import decompose as decomposition
from prism_passes.transforms import input_shapes


@fewer_collections()
def decompose(options: Namespace) -> int:
    _check_options(options, writes_module=False)
    request, source = _request(options), Source.open(options.model)
    program = source.program()
    outcome = api.decompose_program(program, request, options.block_logits)
    for warning in program.warnings:
        print(warning, file=sys.stderr)
    result = source.export(program)
    if options.verify:
        _verify(options, _with_input_shapes(source, options), result, options.model)
    for warning in saving.save(result, options.output):
        print(warning, file=sys.stderr)
    changes, *notes = report.summary(outcome)
    _say(f"{changes}; wrote {options.output}")
    for note in notes:
        _say(f"note: {note}")
    return DONE


@fewer_collections()
def check(options: Namespace) -> int:
    if options.target is None and options.opset is None:
        raise UsageError("check needs --target or --opset")
    request = _request(options)
    program = Source.open(options.model).program()
    outcome, _ = decomposition.survey(program, request)
    name = request.target.name if request.target else None
    if options.json:
        print(json.dumps(report.as_json(options.model, name, outcome), indent=2))
    else:
        print(report.as_table(options.model, name or f"opset {request.opset}", outcome))
    return MODEL_AT_FAULT if outcome.blocked or outcome.obstacles else DONE


def _request(options: Namespace) -> decomposition.Request:
    names = "target", "ops", "opset", "loss_form", "approximate"
    return decomposition.Request.of(input_shapes=dict(options.input_shape), **{n: getattr(options, n) for n in names})


def _with_input_shapes(source: Source, options: Namespace) -> Source:
    if not options.input_shape:
        return source
    program = source.program()
    input_shapes.fix(program, dict(options.input_shape))
    return Source(source.file, source.export(program))


def verify(options: Namespace) -> int:
    before = _with_input_shapes(Source.open(options.before), options)
    after = runtime.load(options.after) if _is_module(options.after) else Source.open(options.after).model()
    _verify(options, before, after, options.after)
    return DONE


def grad(options: Namespace) -> int:
    _check_output(options.output)
    source = Source.open(options.model)
    request = training.request_of(
        **{name: getattr(options, name) for name in ("of", "wrt", "frozen", "loss", "optimizer")},
        **{name: getattr(options, name) for name in ("mask_padding", "scale_grad_by_freq")},
        padding_idx=dict(options.padding_idx or ()),
        loss_options=dict(options.loss_option or ()),
        optimizer_options=dict(options.optimizer_option or ()),
    )
    outcome = training.differentiate_source(source, request)
    for warning in (*outcome.program.warnings, *saving.save(source.export(outcome.program), options.output)):
        print(warning, file=sys.stderr)
    print("\n".join(map(printable, outcome.parameters)), flush=True)
    for line in report.gradient_summary(outcome, options.output):
        _say(line)
    return DONE


def compile(options: Namespace) -> int:
    if options.emit == "linalg":
        return _emit_linalg(options)
    if options.output is None:
        raise UsageError("compile needs -o OUT.vmfb")
    _check_options(options, writes_module=True)
    source = Source.open(options.model)
    compiled = api.compile_source(source, options.device, options.arch, options.block_logits)
    if options.verify:
        _verify(options, source, compiled, options.model)
    compiled.save(options.output)
    archive = "" if compiled._module.archive is None else f", and its weights to {archive_of(options.output)}"
    _say(f"wrote {options.output}{archive}")
    return DONE


def _emit_linalg(options: Namespace) -> int:
    if options.verify or any(value is not None for value in (options.inputs, options.rtol, options.atol)):
        raise UsageError("--emit linalg makes no module to verify")
    source = Source.open(options.model)
    text = api.lower_source(source, options.device, options.arch, options.block_logits).readable_text()
    if options.output in (None, "-"):
        print(text, end="")
    else:
        files.write_bytes(options.output, text.encode())
        _say(f"wrote {options.output}")
    return DONE


def run(options: Namespace) -> int:
    arrays = npz.read(options.inputs) if options.inputs else {}
    if not _is_module(options.file):
        compiled = api.compile(options.file, device=options.device or "cpu", arch=options.arch)
    elif options.device or options.arch:
        raise UsageError("--device and --arch are for a model; a module runs on the device that it was compiled for")
    else:
        compiled = runtime.load(options.file)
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
    _check_output(options.output)
    if writes_module and not _is_module(options.output):
        raise UsageError(printable(f"{options.output} is the name of a model; give the module the extension .vmfb"))


def _check_output(path: str) -> None:
    if not Path(path).parent.is_dir():
        raise UsageError(printable(f"cannot write {path}: its folder does not exist"))


def _verify(options: Namespace, before: Source, after: Model | Compiled, after_file: str) -> None:
    verdict = verifier.verify(before, after, after_file, options.inputs, Tolerance(options.rtol, options.atol))
    print(verdict, flush=True)
    verdict.raise_unless_passed()
    print("verified: the results agree")


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
