"""What runs a step: onnxruntime, or a compiled module."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_prism.api import compiling
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.onnxruntime_sessions import MissingRuntime, onnxruntime_session
from onnx_prism.runtime import Compiled
from prism_passes.backend.pipeline import CompilePipeline
from prism_passes.dialect.annotations import TRAINING
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import ModelError, first_line

_PRODUCTS_IN_FLOAT32 = {"session.qdq_matmulnbits_accuracy_level": "1"}
"""By default it would round the activations to bytes."""


@dataclass(frozen=True)
class Stepper:
    file: str
    inputs: Mapping[str, TensorType]
    optional: Collection[str]
    outputs: Sequence[str]
    run: Callable[[list[str], Mapping[str, Array]], list[Array]]
    recipe: str | None
    alike: Callable[[Model], "Stepper"]
    """For another model, on the same runtime."""
    fixed: Collection[str] = ()


def of_compiled(step: Compiled) -> Stepper:
    def run(names: list[str], feeds: Mapping[str, Array]) -> list[Array]:
        results = dict(zip(step.output_names, step.run(feeds), strict=True))
        return [results[name] for name in names]

    def alike(model: Model) -> Stepper:
        pipeline = CompilePipeline(step._module.origin.device, step._module.origin.arch)
        return of_compiled(compiling.built(Source(model.file, model), pipeline, None, step._threads))

    inputs, signature = step._input_types(), step._signature
    return Stepper(step._file, inputs, (), step.output_names, run, signature.training, alike, signature.frozen_inputs)


def on_onnxruntime(model: Model, providers: Sequence[Any], options: Any) -> Stepper:
    """onnxruntime has no base class for its errors."""
    try:
        session = onnxruntime_session(model, providers, optimized=True, settings=_PRODUCTS_IN_FLOAT32, options=options)
    except MissingRuntime:
        raise
    except Exception as error:
        raise ModelError.about(model.file, f"onnxruntime cannot load it: {first_line(error)}") from None

    def run(names: list[str], feeds: Mapping[str, Array]) -> list[Array]:
        try:
            return list(session.run(names, feeds))
        except Exception as error:
            raise ModelError.about(file, f"the step failed: {first_line(error)}") from None

    file, graph = model.file, model.proto.graph
    defaults, outputs = {x.name for x in graph.initializer}, [info.name for info in graph.output]
    recipe = next((entry.value for entry in model.proto.metadata_props if entry.key == TRAINING), None)
    inputs = model.input_types()
    return Stepper(file, inputs, defaults, outputs, run, recipe, lambda x: on_onnxruntime(x, providers, options))
