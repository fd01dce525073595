"""The runtimes that verification trusts: onnxruntime with its optimiser off, then onnx's reference evaluator."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from onnx_prism.model import Model
from onnx_prism.onnxruntime_sessions import onnxruntime_session as onnxruntime_session
from onnx_prism.runtime import Compiled
from onnx_prism.verification import randomness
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
    loaders: dict[str, Callable[[Model], _Run]] = {"onnxruntime": _on_onnxruntime}
    if any(tensor.data_type == TensorProto.INT8 for tensor in subject.proto.graph.initializer):
        loaders["onnxruntime with exact int8 products"] = functools.partial(_on_onnxruntime, exact_int8=True)
    loaders["onnx's reference evaluator"] = _reference
    model = subject
    if randomness.draws(model):
        model = randomness.seeded(model)
        loaders = {name: functools.partial(_afresh, load) for name, load in loaders.items()}
    return [Evaluator(name, functools.partial(load, model), names) for name, load in loaders.items()]


def _afresh(load: Callable[[Model], _Run], model: Model) -> _Run:
    """Loaded again for each run, so that each starts from the seed."""
    unused = [load(model)]  # a failure to load shows now
    return lambda feeds: (unused.pop() if unused else load(model))(feeds)


def first_results(evaluators: Iterable[Evaluator], feeds: Feeds) -> Outputs:
    """From the first that runs. If none does, raises the first one's error."""
    failures = []
    for evaluator in evaluators:
        try:
            return evaluator(feeds)
        except EvaluationError as error:
            failures.append(error)
    raise failures[0]


def _on_onnxruntime(model: Model, *, exact_int8: bool = False) -> _Run:
    """Without VNNI, its products of uint8 and int8 saturate, unless its optimiser is told to avoid them."""
    settings = {"session.x64quantprecision": "1"} if exact_int8 else {}
    session = onnxruntime_session(model, optimized=exact_int8, settings=settings)
    return lambda feeds: session.run(None, dict(feeds))


def _reference(model: Model) -> _Run:
    whole = model.copy()
    whole.embed_external_data()
    evaluator = ReferenceEvaluator(whole.proto)
    return lambda feeds: evaluator.run(None, dict(feeds))  # type: ignore[return-value]
