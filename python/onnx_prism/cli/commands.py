"""The subcommands of `onnx-prism`. Each imports what it needs, so that running a module imports no compiler."""

from argparse import Namespace
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from onnx_prism import runtime
from onnx_prism.cli.console import DONE, MODEL_AT_FAULT, Console
from onnx_prism.io import files, npz
from onnx_prism.io.module_files import archive_of
from prism_passes.dialect.types import Array
from prism_passes.errors import UsageError, printable

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


def _given(kind: type[T], options: Namespace) -> T:
    """From the options that have its fields' names."""
    return kind(**_keywords(kind, options))


def _keywords(kind: type[T], options: Namespace) -> dict[str, Any]:
    given = {each.name: getattr(options, each.name, None) for each in fields(kind)}
    return {name: value for name, value in given.items() if value is not None}


def decompose(options: Namespace, console: Console) -> int:
    from onnx_prism.api import results, rewriting
    from onnx_prism.cli import report
    from prism_passes.transforms.decompose import Decompose

    request, toolchain = _given(Decompose, options), _given(results.Toolchain, options)
    job = rewriting.Job(
        request, _given(results.Verification, options), toolchain, options.block_logits, options.save_target
    )
    _, outcome = job.run(options.model, options.output, console)
    console.record(output=options.output)
    console.say(f"{report.summary(outcome, request.input_shapes, request.input_values)}; wrote {options.output}")
    for note in outcome.notes():
        console.say(f"note: {note}")
    return DONE


def check(options: Namespace, console: Console) -> int:
    from onnx_prism.api.rewriting import checked
    from onnx_prism.cli import report
    from prism_passes.transforms.decompose import Decompose

    fit, outcome = checked(options.model, request := _given(Decompose, options), console)
    goal = f"opset {request.opset}" if request.opset else f"a form without {', '.join(sorted(request.ops or ()))}"
    console.show(report.as_table(fit, fit.target or goal, outcome))
    console.record(**asdict(fit))
    return DONE if fit.reachable else MODEL_AT_FAULT


def targets(options: Namespace, console: Console) -> int:
    from onnx_prism.cli import report
    from prism_passes.targets.files import load_target, shipped_names

    shipped = [load_target(name) for name in shipped_names()]
    console.show(report.targets_table(shipped))
    console.record(targets=[report.target_as_json(target) for target in shipped])
    return DONE


def verify(options: Namespace, console: Console) -> int:
    from onnx_prism.api.results import Toolchain, Verification, compared
    from prism_passes.transforms.ports import Specialize

    verification = Verification(True, options.inputs, options.rtol, options.atol)
    settings = _given(Specialize, options), verification, _given(Toolchain, options), options.reproducer
    (report := compared(options.before, options.after, *settings, console)).raise_unless_passed()
    for note in report.notes if report.fallback else ():
        console.say(f"note: {note}")
    return DONE


def probe(options: Namespace, console: Console) -> int:
    from onnx_prism.api.probing import probe

    given = {name: getattr(options, name) for name in ("output", "ops", "runs", "python", "time_limit")}
    text = probe(options.on, **{name: value for name, value in given.items() if value is not None})
    console.record(output=options.output)
    console.say(f"{text.splitlines()[0].partition(' from ')[2].removesuffix('.')}; wrote {options.output}")
    return DONE


def grad(options: Namespace, console: Console) -> int:
    from onnx_prism.api.gradients import with_gradients
    from onnx_prism.cli import report
    from prism_passes.autodiff.differentiate import Grad

    _, program, outcome = with_gradients(
        options.model, options.output, console, options.initial_state, **_keywords(Grad, options)
    )
    console.show("\n".join(map(printable, outcome.parameters)))
    console.record(model=options.model, output=options.output, of=outcome.of, parameters=outcome.parameters)
    console.record(gradients=outcome.gradients, new_inputs=outcome.new_inputs, caveats=outcome.notes)
    for line in report.gradient_summary(program, outcome, options.output, has_optimizer=bool(options.optimizer)):
        console.say(line)
    return DONE


def compile(options: Namespace, console: Console) -> int:
    from onnx_prism.api import compiling, results
    from prism_passes.backend.pipeline import CompilePipeline
    from prism_passes.transforms.ports import Specialize

    is_linalg, archive = options.emit == "linalg", None
    output = None if is_linalg and options.output == "-" else options.output
    if output is None and not is_linalg:
        raise UsageError("compile needs -o OUT.vmfb")
    job = (
        options.model,
        _given(CompilePipeline, options),
        _given(Specialize, options),
        output,
        _given(results.Verification, options),
    )
    if not is_linalg:
        module = compiling.compiled(*job, console, runtime.checked_threads(options.threads))
        archive = None if module._module.archive is None else str(archive_of(options.output))
        console.record(weights=archive)
    elif (text := compiling.linalg_text(*job, console)) and output is None:
        console.show(text.removesuffix("\n"))
        console.record(text=text)
        return DONE
    console.record(output=output)
    console.say(f"wrote {output}, and its weights to {archive}" if archive else f"wrote {output}")
    return DONE


def run(options: Namespace, console: Console) -> int:
    written = (
        [] if options.output is None else [replace(files.ARRAYS, takes_unknown_suffixes=False).check(options.output)]
    )
    files.spare([options.file, archive_of(options.file)], *written)
    arrays = npz.read(options.inputs) if options.inputs else {}
    if files.MODEL.is_name_of(options.file):
        from onnx_prism.api import compiling
        from onnx_prism.io.model_files import Source
        from prism_passes.backend.pipeline import CompilePipeline

        files.spare((source := Source.open(options.file)).data_files(), *written)
        compiled = compiling.built(source, _given(CompilePipeline, options), console, options.threads)
    elif options.device or options.arch:
        raise UsageError("--device and --arch are for a model; a module runs on the device that it was compiled for")
    else:
        compiled = runtime.load(options.file, threads=options.threads)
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


def profile(options: Namespace, console: Console) -> int:
    from onnx_prism.api.profiling import profiled
    from onnx_prism.cli import timings

    result = profiled(options.file, options.inputs, options.against, options.threads, console)
    console.show(timings.as_table(result))
    console.record(**asdict(result))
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
