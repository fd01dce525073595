"""What runs a whole model: onnxruntime with its optimiser off if it is sound on every node, or else the interpreter."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper, inliner

from onnx_prism.io.model import Model, nodes_in
from onnx_prism.onnxruntime_sessions import MissingRuntime, import_onnxruntime
from onnx_prism.runtime import Compiled
from onnx_prism.verification import randomness
from onnx_prism.verification.oracles.interpreter import Interpreter
from onnx_prism.verification.oracles.on_onnxruntime import OnOnnxruntime, whole_session
from onnx_prism.verification.oracles.on_reference import OnReference
from onnx_prism.verification.oracles.single_node import Compute, InvalidOperands, SingleNode, Values
from prism_passes.dialect.types import Array
from prism_passes.errors import Error, Refusal, first_line

ONNXRUNTIME, REFERENCE, IN_FLOAT32 = "onnxruntime", "onnx's reference evaluator", "onnxruntime in float32"

Feeds: TypeAlias = Mapping[str, Array]
Outputs: TypeAlias = Mapping[str, Any]
_Run: TypeAlias = Callable[[Feeds], Values]


class EvaluationError(Error):
    """A runtime cannot load a model, or cannot run it on some inputs."""

    def __init__(self, problem: str, remedy: str | None = None) -> None:
        super().__init__(problem)
        self.remedy = remedy


class LoadError(EvaluationError):
    """No sound runtime can load a model, whatever its inputs."""


class Evaluator:
    """One model on one runtime, loaded on first use. Neither runtime has a base class for its errors."""

    def __init__(self, name: str, load: Callable[[], _Run], inputs: Iterable[str], outputs: Iterable[str]) -> None:
        self._name, self._load = name, load
        self._inputs, self._outputs = set(inputs), list(outputs)

    @property
    def name(self) -> str:
        return self._name

    @functools.cached_property
    def _loaded(self) -> _Run | str:
        try:
            return self._load()
        except Exception as error:
            return first_line(error, 200)

    def unload(self) -> None:
        """Free the weights until the next call."""
        if not isinstance(vars(self).get("_loaded", ""), str):
            del self._loaded

    def __call__(self, feeds: Feeds) -> Outputs:
        """Feeds for inputs that the model lacks are left out: it is right without them if they do not matter."""
        if isinstance(self._loaded, str):
            raise LoadError(f"{self._name}: {self._loaded}")
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                results = self._loaded({name: x for name, x in feeds.items() if name in self._inputs})
            return dict(zip(self._outputs, results, strict=True))
        except EvaluationError:
            raise
        except Exception as error:
            raise EvaluationError(f"{self._name}: {first_line(error)}") from None


class NodeByNode(Evaluator):
    """Each node runs on the first of these oracles that is sound on it, and can load it."""

    def __init__(self, model: Model, preference: Sequence[str], remedy: str | None = None) -> None:
        graph = model.proto.graph
        super().__init__(
            preference[0], self._interpreter, *([x.name for x in xs] for xs in (graph.input, graph.output))
        )
        self.model, self._preference, self._oracles = model, preference, _new_oracles()
        self._draws, self._remedy = bool(randomness.draws(self.model)), remedy
        self.used: set[str] = set()

    @property
    def name(self) -> str:
        return " and ".join(name for name in self._preference if name in self.used) or self._name

    def _interpreter(self) -> _Run:
        return lambda feeds: self._interpret(self.compute, feeds)

    def _interpret(self, compute: Compute, feeds: Feeds) -> Values:
        if self._draws:
            self._oracles = _new_oracles()  # each run starts from the seeds
        return Interpreter(self.model, compute).run(feeds)

    def run_with(self, compute: Compute, feeds: Feeds) -> Outputs:
        """With each node computed by something that wraps `self.compute`."""
        run = functools.partial(self._interpret, compute)
        return Evaluator(self._name, lambda: run, self._inputs, self._outputs)(feeds)

    def compute(self, node: SingleNode) -> Values:
        title = f"node '{node.proto.name}' ({node.operator})" if node.proto.name else f"a {node.operator} node"
        problems: dict[str, str] = {}
        for name in self._preference:
            try:
                results = self._oracles[name](node)
            except InvalidOperands as error:
                raise EvaluationError(f"{name}: {title}: {error}") from None
            except Refusal as error:
                problems[name] = str(error)
            else:
                self.used.add(name)
                return results
        problems.pop(IN_FLOAT32, None)
        raise LoadError(
            f"{title}: " + "; ".join(f"on {name}, {problem}" for name, problem in problems.items()), self._remedy
        )


def _new_oracles() -> dict[str, Compute]:
    onnxruntime = OnOnnxruntime()
    return {ONNXRUNTIME: onnxruntime, REFERENCE: OnReference(), IN_FLOAT32: onnxruntime.in_float32}


class Runtimes:
    """The evaluators of a module, or of a model without local functions."""

    def __init__(self, subject: Model | Compiled) -> None:
        self.all: list[Evaluator]
        """In order of preference."""
        self.node_by_node: NodeByNode | None = None
        self.second_opinion: NodeByNode | None = None
        if isinstance(subject, Compiled):
            self.all = [
                Evaluator("the compiled module", lambda: subject.run, subject.input_names, subject.output_names)
            ]
            return
        try:
            import_onnxruntime()
        except MissingRuntime as error:
            self.node_by_node = NodeByNode(subject, [REFERENCE], str(error))
            self.all = [self.node_by_node]
            return
        names = ([info.name for info in infos] for infos in (subject.proto.graph.input, subject.proto.graph.output))
        self.node_by_node = NodeByNode(subject, [ONNXRUNTIME, REFERENCE, IN_FLOAT32])
        whole = Evaluator(ONNXRUNTIME, lambda: _on_onnxruntime(subject), *names)
        self.second_opinion = NodeByNode(subject, [REFERENCE, ONNXRUNTIME, IN_FLOAT32])
        self.all = [whole, self.node_by_node, self.second_opinion]

    def run(self, feeds: Feeds, *, tries_all: bool = False) -> tuple[Evaluator, Outputs]:
        """On the first that loads. To fail on the inputs earns no second try, as another may only be more lenient."""
        failures: list[EvaluationError] = []
        for evaluator in self.all:
            try:
                return evaluator, evaluator(feeds)
            except EvaluationError as error:
                failures.append(error)
                if not (tries_all or isinstance(error, LoadError)):
                    break
        raise next((error for error in failures if not isinstance(error, LoadError)), failures[-1])

    def unload(self) -> None:
        for evaluator in self.all:
            evaluator.unload()


def inlined(model: Model) -> Model:
    """By onnx's inliner, since ours is among what is being verified."""
    if not model.proto.functions:
        return model
    proto = model.copy().proto
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in proto.functions}
    for node in nodes_in(proto):  # it disregards these
        given = {each.name for each in node.attribute}
        offered = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(each for each in offered if each.name not in given)
    return Model(inliner.inline_local_functions(proto, convert_version=True), model.file, model.folder)


def without_zipmaps(model: Model) -> Model:
    """With the matrix of scores in place of each output of maps, as targets give it."""
    outputs = {info.name for info in model.proto.graph.output}
    zipped = {node.output[0] for node in model.proto.graph.node if node.op_type == "ZipMap"} & outputs
    if not zipped:
        return model
    graph = (model := model.copy()).proto.graph
    for node in (node for node in graph.node if node.output[0] in zipped):
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
    for info in (info for info in graph.output if info.name in zipped):
        info.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    return model


def _on_onnxruntime(model: Model) -> _Run:
    sessions, draws = [whole_session(model)], bool(randomness.draws(model))

    def run(feeds: Feeds) -> Values:
        if not sessions:
            sessions.append(whole_session(model))
        session = sessions.pop() if draws else sessions[0]  # each run starts from the seeds
        results: Values = session.run(None, dict(feeds))
        return results

    return run
