"""The runtimes that verification trusts: onnxruntime with its optimiser off, then onnx's reference evaluator."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import onnxruntime
from onnx import ModelProto
from onnx.reference import ReferenceEvaluator

from onnx_prism.model import Model
from onnx_prism.runtime import Compiled
from prism_passes.dialect import types
from prism_passes.dialect.types import Array
from prism_passes.errors import Error, first_line

Feeds: TypeAlias = Mapping[str, Array]
Outputs: TypeAlias = Mapping[str, Any]
_Run: TypeAlias = Callable[[Feeds], Sequence[Any]]


class EvaluationError(Error):
    """A runtime cannot load a model, or cannot run it on some inputs."""


class LoadError(EvaluationError):
    """A runtime cannot load a model."""


class Evaluator:
    """One model on one runtime, loaded on first use. Neither runtime has a base class for its errors."""

    def __init__(self, name: str, load: Callable[[], _Run], output_names: Sequence[str]) -> None:
        self.name = name
        self._load = load
        self._output_names = output_names

    @functools.cached_property
    def _loaded(self) -> _Run | str:
        try:
            return self._load()
        except Exception as error:
            return first_line(error, 200)

    def __call__(self, feeds: Feeds) -> Outputs:
        if isinstance(self._loaded, str):
            raise LoadError(f"{self.name}: {self._loaded}")
        try:
            with warnings.catch_warnings(action="ignore"):
                return dict(zip(self._output_names, self._loaded(feeds), strict=True))
        except Exception as error:
            raise EvaluationError(f"{self.name}: {first_line(error)}") from None


def evaluators_for(subject: Model | Compiled) -> list[Evaluator]:
    """In order of preference."""
    if isinstance(subject, Compiled):
        return [Evaluator("the compiled module", lambda: subject.run, subject.output_names)]
    names = [info.name for info in subject.proto.graph.output]
    return [
        Evaluator("onnxruntime", lambda: _run_on_onnxruntime(subject), names),
        Evaluator("onnx's reference evaluator", lambda: _reference(subject), names),
    ]


def _run_on_onnxruntime(model: Model) -> _Run:
    session = onnxruntime_session(model)
    return lambda feeds: session.run(None, dict(feeds))


def onnxruntime_session(
    model: Model, providers: Sequence[str] = ("CPUExecutionProvider",), *, optimized: bool = False
) -> Any:
    for info in (*model.proto.graph.input, *model.proto.graph.output):
        if (tensor := types.tensor_type_of(info.type)) and tensor.dtype.isbuiltin != 1:
            raise LoadError(f"its Python interface has no {tensor.dtype}")
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if model.folder is not None:
        folder = str(model.folder.resolve())
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return onnxruntime.InferenceSession(model.proto.SerializeToString(), options, list(providers))


def _reference(model: Model) -> _Run:
    whole = Model(ModelProto(), model.file, model.folder)
    whole.proto.CopyFrom(model.proto)
    whole.embed_external_data()
    evaluator = ReferenceEvaluator(whole.proto)
    return lambda feeds: evaluator.run(None, dict(feeds))  # type: ignore[return-value]
