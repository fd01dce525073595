"""What the subcommands of `onnx-prism` do."""

import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_prism import api, files, model_files, npz, outputs, runtime, saving
from onnx_prism.cli import report
from onnx_prism.cli.console import Console
from onnx_prism.cli.status import DONE, MODEL_AT_FAULT
from onnx_prism.model import Model
from onnx_prism.model_files import Source
from onnx_prism.module_files import archive_of
from onnx_prism.progress import progress
from onnx_prism.runtime import Compiled
from onnx_prism.training import api as training
from onnx_prism.verification import verifier
from onnx_prism.verification.comparison import Tolerance
from onnx_prism.verification.fixed_sizes import fixed_sizes
from prism_passes.dialect.caching import fewer_collections
from prism_passes.dialect.types import Array
from prism_passes.errors import Diagnostic, Place, SlowModuleWarning, UsageError, printable
from prism_passes.reading import PathLike
from prism_passes.targets.files import load_target, shipped_names
from prism_passes.transforms import decompose as decomposition
from prism_passes.transforms.request import Request

if TYPE_CHECKING:
    from prism_passes.toolchain.iree_compiler import Lowered


@fewer_collections()
def decompose(options: Namespace, console: Console) -> int:
    _check_comparing(options)
    _check_output(options.output, outputs.MODEL)
    request, source = _request(options), Source.open(options.model, in_place=True)
    _spare_from_model(options.output, source, options.inputs, *(request.target.files if request.target else ()))
    with progress(f"decomposing {options.model}"):
        program = source.program()
        outcome = api.decompose_program(program, request, options.block_logits)
    console.record(model=options.model, **report.changes_as_json(outcome))
    console.warn(program.warnings)
    result = source.export(program)
    if options.verify:
        _verify(
            options, console, source.with_input_shapes(request.input_shapes), verifier.Candidate(result, options.model)
        )
    saving.save(result, options.output)
    console.record(output=options.output)
    console.say(f"{report.summary(outcome, request.input_shapes)}; wrote {options.output}")
    for note in outcome.notes():
        console.say(f"note: {note}")
    return DONE


@fewer_collections()
def check(options: Namespace, console: Console) -> int:
    if options.target is None and options.opset is None and options.ops is None:
        raise UsageError("check needs --target, --opset or --ops")
    request = _request(options)
    program = Source.open(options.model, in_place=True).program()
    outcome, _ = decomposition.survey(program, request)
    console.warn(program.warnings)
    name = request.target.name if request.target else None
    console.show(report.as_table(options.model, name or _goal(request), outcome))
    console.record(**report.as_json(options.model, name, outcome))
    return DONE if outcome.is_reachable else MODEL_AT_FAULT


def _goal(request: Request) -> str:
    return f"opset {request.opset}" if request.opset else f"a form without {', '.join(sorted(request.ops or ()))}"


def targets(options: Namespace, console: Console) -> int:
    shipped = [load_target(name) for name in shipped_names()]
    console.show(report.targets_table(shipped))
    console.record(targets=[report.target_as_json(target) for target in shipped])
    return DONE


def _request(options: Namespace) -> Request:
    names = "target", "ops", "opset", "loss_form", "approximate"
    return Request.of(input_shapes=dict(options.input_shape or ()), **{n: getattr(options, n) for n in names})


def _opened(file: str, options: Namespace) -> Source:
    return Source.open(file, in_place=True).with_input_shapes(dict(options.input_shape or ()))


def verify(options: Namespace, console: Console) -> int:
    before = _opened(options.before, options)
    after = (
        runtime.load(options.after) if _is_module(options.after) else Source.open(options.after, in_place=True).model()
    )
    if shapes := fixed_sizes(before.model(), after):
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        console.warn([Diagnostic(Place(options.after), f"it takes only {listed}, unlike the original", "warning")])
        before = before.with_input_shapes(shapes)
    _verify(options, console, before, verifier.Candidate(after, options.after))
    return DONE


def grad(options: Namespace, console: Console) -> int:
    _check_output(options.output, outputs.MODEL)
    source = Source.open(options.model)
    _spare_from_model(options.output, source)
    if options.optimizer:  # a step takes the weights as inputs, and does not hold them
        outputs.spare([source.file], options.output)
    request = training.request_of(
        **{name: getattr(options, name) for name in ("of", "wrt", "frozen", "loss", "optimizer")},
        **{name: getattr(options, name) for name in ("mask_padding", "scale_grad_by_freq", "weights_as_stored")},
        padding_idx=dict(options.padding_idx or ()),
        loss_options=dict(options.loss_option or ()),
        optimizer_options=dict(options.optimizer_option or ()),
        input_shapes=dict(options.input_shape or ()),
    )
    outcome = training.differentiate_source(source, request)
    console.warn(outcome.program.warnings)
    saving.save(source.export(outcome.program), options.output)
    console.show("\n".join(map(printable, outcome.parameters)))
    console.record(model=options.model, output=options.output, of=outcome.of, parameters=list(outcome.parameters))
    console.record(new_inputs=list(outcome.new_inputs), caveats=list(outcome.notes))
    for line in report.gradient_summary(outcome, options.output, has_optimizer=bool(options.optimizer)):
        console.say(line)
    return DONE


def compile(options: Namespace, console: Console) -> int:
    if options.emit == "linalg":
        return _emit_linalg(options, console)
    if options.output is None:
        raise UsageError("compile needs -o OUT.vmfb")
    _check_comparing(options)
    _check_output(options.output, outputs.MODULE)
    source = _opened(options.model, options)
    outputs.spare([source.file, *source.data_files(), options.inputs], options.output, archive_of(options.output))

    def recompile(model: Model) -> Compiled:
        return _compiled(Source(source.file, model), options, None)

    compiled = _compiled(source, options, console)
    origin = compiled._module.origin
    console.record(model=options.model, device=origin.device, arch=origin.arch)
    if options.verify:
        _verify(options, console, source, verifier.Candidate(compiled, options.model, recompile))
    compiled.save(options.output)
    archive = None if compiled._module.archive is None else str(archive_of(options.output))
    console.record(output=options.output, weights=archive)
    console.say(f"wrote {options.output}, and its weights to {archive}" if archive else f"wrote {options.output}")
    return DONE


def _compiled(source: Source, options: Namespace, console: Console | None) -> Compiled:
    lowered = _lowered(source, options, console)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowModuleWarning)
        compiled = api.compile_lowered(lowered)
    if console:
        console.warn(warning.message for warning in caught if warning.category is SlowModuleWarning)
    return compiled


def _lowered(source: Source, options: Namespace, console: Console | None) -> "Lowered":
    lowered, remarks = api.lower_source(source, options.device or "cpu", options.arch, options.block_logits)
    if console:
        console.warn(remarks)
    return lowered


def _emit_linalg(options: Namespace, console: Console) -> int:
    if options.verify or any(value is not None for value in (options.inputs, options.rtol, options.atol)):
        raise UsageError("--emit linalg makes no module to verify")
    source, is_shown = _opened(options.model, options), options.output in (None, "-")
    if not is_shown:
        _check_output(options.output, outputs.IR)
        outputs.spare([source.file, *source.data_files()], options.output)
    text = _lowered(source, options, console).readable_text()
    if is_shown:
        console.show(text.removesuffix("\n"))
        console.record(text=text)
    else:
        files.write_bytes(options.output, text.encode())
        console.record(output=options.output)
        console.say(f"wrote {options.output}")
    return DONE


def run(options: Namespace, console: Console) -> int:
    written = [] if options.output is None else [options.output]
    for path in written:
        _check_output(path, replace(outputs.ARRAYS, takes_unknown_suffixes=False))
    outputs.spare([options.file, archive_of(options.file)], *written)
    arrays = npz.read(options.inputs) if options.inputs else {}
    if not _is_module(options.file):
        source = Source.open(options.file)
        outputs.spare(source.data_files(), *written)
        compiled = _compiled(source, options, console)
    elif options.device or options.arch:
        raise UsageError("--device and --arch are for a model; a module runs on the device that it was compiled for")
    else:
        compiled = runtime.load(options.file)
    results = dict(zip(compiled.output_names, compiled.run(compiled._feeds_among(arrays)), strict=True))
    if options.output:
        npz.write(options.output, results)
        console.record(output=options.output)
        console.say(f"wrote {options.output}")
    else:
        for name, array in results.items():
            console.show(f"{printable(name)}: {array.dtype} {[*array.shape]} = {array[()]!s}")
    if options.json:
        console.record(outputs={name: _array_as_json(x, with_values=not options.output) for name, x in results.items()})
    return DONE


def _array_as_json(array: Array, *, with_values: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": str(array.dtype), "shape": [*array.shape]}
    if with_values:
        values = array.astype(object)
        # JSON has no numbers for these.
        for word, is_special in ("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf):
            values[is_special(array)] = word
        fields["values"] = values.tolist()
    return fields


def _is_module(path: str) -> bool:
    return model_files.known_format(path) is None


def _check_comparing(options: Namespace) -> None:
    if not options.verify and any(value is not None for value in (options.inputs, options.rtol, options.atol)):
        raise UsageError("--inputs, --rtol and --atol need --verify")


def _spare_from_model(output: str, source: Source, *others: PathLike | None) -> None:
    """A model may replace a model, and `saving` looks after the weights."""
    outputs.spare(others, output, *saving.data_files_of(output))
    outputs.spare([source.file], *saving.data_files_of(output))


def _check_output(path: str, kind: outputs.Kind) -> None:
    """Refuse now what would otherwise show only after the work is done."""
    if path == "-":
        raise UsageError("cannot write this to standard output; give -o the name of a file")
    if Path(path).is_dir():
        raise UsageError(f"cannot write '{path}': it is a folder; give the name of a file")
    if not Path(path).parent.is_dir():
        raise UsageError(f"cannot write {path}: its folder does not exist")
    kind.check_name(path)


def _verify(options: Namespace, console: Console, before: Source, after: verifier.Candidate) -> None:
    verdict = verifier.verify(before, after, options.inputs, Tolerance(options.rtol, options.atol))
    console.show(str(verdict))
    console.record(verification=verdict.as_json())
    verdict.raise_unless_passed()
