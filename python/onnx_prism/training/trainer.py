"""A training loop, on onnxruntime or on a compiled step."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from onnx import ModelProto, TensorProto, numpy_helper

from onnx_prism.io import npz
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.onnxruntime_sessions import MissingRuntime, onnxruntime_session
from onnx_prism.runtime import Compiled, check_feed, check_names
from onnx_prism.training.evaluation import for_evaluation
from prism_passes.autodiff.differentiate import GRAD, UNTANGLED
from prism_passes.autodiff.optimizers import LEARNING_RATE, MASTER, SKIPPED, STEP
from prism_passes.autodiff.sharing import Tie, untangle
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import ModelError, first_line
from prism_passes.reading import PathLike

_FORMAT_KEY, _FORMAT = "onnx_prism.format", 1


@dataclass(frozen=True)
class _Stepper:
    file: str
    inputs: Mapping[str, TensorType]
    optional: Collection[str]
    outputs: Sequence[str]
    run: Callable[[list[str], Mapping[str, Array]], list[Array]]
    fixed: Collection[str] = ()


def _of_compiled(step: Compiled) -> _Stepper:
    def run(names: list[str], feeds: Mapping[str, Array]) -> list[Array]:
        results = dict(zip(step.output_names, step.run(feeds), strict=True))
        return [results[name] for name in names]

    return _Stepper(step._file, step._input_types(), (), step.output_names, run, step._signature.frozen_inputs)


def _on_onnxruntime(step: ModelLike, providers: Sequence[str]) -> _Stepper:
    """onnxruntime has no base class for its errors."""
    model = Source.open(step).model()
    try:
        session = onnxruntime_session(model, [providers] if isinstance(providers, str) else providers, optimized=True)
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
    return _Stepper(file, model.input_types(), defaults, outputs, run)


def _is_spoilt(old: Array, new: Array) -> bool:
    return not (is_finite := np.isfinite(new)).all() and bool((~is_finite & np.isfinite(old)).any())


class Trainer:
    """Carries the state of `step`, which `grad(model, optimizer=...)` made, from one batch to the next.

    The step runs on onnxruntime, unless it is a `Compiled`.
    `state` holds the weights and the optimizer's state by name. `initial` gives those that are no initializers of the
    model. `learning_rate` may be changed between steps.
    """

    def __init__(
        self,
        model: ModelLike,
        step: ModelLike | Compiled,
        *,
        learning_rate: float = 1e-3,
        initial: Mapping[str, npt.ArrayLike] | None = None,
        providers: Sequence[str] = ("CPUExecutionProvider",),
    ) -> None:
        self.learning_rate = learning_rate
        source = Source.open(model)
        self._model, self._ties = source.model(), list[Tie]()
        self._stepper = _of_compiled(step) if isinstance(step, Compiled) else _on_onnxruntime(step, providers)
        self._file, self._types, outputs = self._stepper.file, self._stepper.inputs, self._stepper.outputs
        carried = [name for name in self._types if name + UPDATED in outputs]
        if STEP not in carried:
            raise ModelError.about(self._file, "it updates no weights; make it with grad's option optimizer")
        fixed = [name for name in self._stepper.fixed if name + UPDATED in outputs]
        if fixed:
            raise ModelError.about(self._file, f"its weight '{fixed[0]}' was compiled as a constant; run grad again")
        if UNTANGLED in outputs:
            untangled = untangle(program := source.program())
            self._model = source.export(program) if untangled.has_new_weights else self._model
            self._ties = untangled.ties
        self.state = self._initial_state(carried, initial or {})
        internal = {name + end for name in carried for end in (UPDATED, GRAD)} | {UNTANGLED}
        self._results = [name for name in dict.fromkeys(outputs) if name not in internal]

    def step(self, feeds: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """Train on one batch. Returns the model's own outputs and its loss, from before the update.

        If the step is not finite, it raises `Error` and changes nothing.
        """
        own = [name for name in self._types if name not in self.state and name != LEARNING_RATE]
        check_names(self._file, feeds, [name for name in own if name in feeds or name not in self._stepper.optional])
        arrays = self._checked(self._file, {**feeds, **self.state, LEARNING_RATE: np.float32(self.learning_rate)})
        results = self._stepper.run([*self._results, *(name + UPDATED for name in self.state)], arrays)
        own_results, state = dict(zip(self._results, results, strict=False)), results[len(self._results) :]
        is_skipped = own_results.pop(SKIPPED, None)  # the steps of version 0.1 do not check themselves
        if any(map(_is_spoilt, self.state.values(), state)) if is_skipped is None else is_skipped:
            problem = "this batch gives NaN or an infinity, so the weights and the state stay as they were"
            raise ModelError.about(self._file, f"{problem}; check the batch and the learning rate")
        self.state = dict(zip(self.state, state, strict=True))
        return own_results

    def trained_model(self, *, training: bool = False) -> ModelProto:
        """A copy of the model with the weights as they are now. It predicts as after PyTorch's `eval()`.

        With `training`, it stays in the mode that it is in.
        """
        trained = self._model.copy() if training else for_evaluation(self._model, self.state)
        weights = dict(self.state)
        for tie in self._ties:
            if tie.original in weights:
                weights[tie.copy] = weights[tie.original].T if tie.is_transposed else weights[tie.original]
        graph = trained.proto.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        given = [info.name for info in graph.input if info.name in weights and info.name not in stored]
        for name, tensor in (stored | {name: graph.initializer.add() for name in given}).items():
            if name in weights:
                new = numpy_helper.from_array(np.asarray(weights[name]), name)
                new.MergeFrom(TensorProto(doc_string=tensor.doc_string or None, metadata_props=tensor.metadata_props))
                tensor.CopyFrom(new)
        trained.embed_external_data()
        return trained.proto

    def save(self, path: PathLike) -> None:
        """Write the state and the learning rate as an .npz file."""
        npz.write(path, {_FORMAT_KEY: np.array(_FORMAT), LEARNING_RATE: np.array(self.learning_rate), **self.state})

    def restore(self, path: PathLike) -> None:
        """Go on from where `save` was called."""
        arrays = npz.read(path)
        if (version := arrays.pop(_FORMAT_KEY, None)) is None:
            raise ModelError.about(path, "it is not a saved state; give a file from Trainer.save")
        if version.tolist() != _FORMAT:
            raise ModelError.about(path, f"it has format {version.tolist()}; upgrade onnx-prism")
        masters = [name for name in self.state if name.endswith(f".{MASTER}") and name.rpartition(".")[0] in self.state]
        arrays = {name: np.zeros_like(self.state[name]) for name in masters} | arrays  # zeros stand for the weight
        if odd := sorted(arrays.keys() ^ {*self.state, LEARNING_RATE}):
            problem = f"it is the state of another step: only one of them has '{odd[0]}'"
            remedy = "give grad the same options, and for a state from version 0.1 also --weights-as-stored"
            raise ModelError.about(path, f"{problem}; {remedy}")
        state = self._checked(str(path), {name: arrays[name] for name in self.state})
        self.state, self.learning_rate = state, float(arrays[LEARNING_RATE].item())

    def _initial_state(self, names: Sequence[str], given: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        check_names(self._file, given, [name for name in names if name in given])
        stored = {tensor.name: tensor for tensor in self._model.proto.graph.initializer}
        state: dict[str, Array] = {}
        for name in names:
            owner = name.rpartition(".")[0]
            if name in given or name in stored:
                state[name] = np.array(given[name] if name in given else self._model.array(stored[name]))
            elif name == STEP or owner in state:
                state[name] = np.zeros(() if name == STEP else state[owner].shape, self._types[name].dtype)
            else:
                raise ModelError.about(self._model.file, f"it has no initializer '{name}'; give that in `initial`")
        return self._checked(self._model.file, state)

    def _checked(self, file: str, given: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        arrays = {name: np.asarray(value) for name, value in given.items()}
        for name, array in arrays.items():
            check_feed(file, name, array, self._types[name].dtype, self._types[name].shape)
        return {name: array.astype(self._types[name].dtype, copy=False) for name, array in arrays.items()}
