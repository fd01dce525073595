"""A training loop, on onnxruntime or on a compiled step."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import ModelProto

from onnx_prism.io import npz
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.runtime import Compiled, check_feed, check_names
from onnx_prism.training import steppers
from onnx_prism.training.assembly import Assembly, read_recipe
from prism_passes.autodiff.differentiate import GRAD, UNTANGLED
from prism_passes.autodiff.optimizers import LEARNING_RATE, MASTER, SKIPPED, STEP
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, UsageError
from prism_passes.reading import PathLike

_FORMAT_KEY, _FORMAT = "onnx_prism.format", 1


def _is_spoilt(old: Array, new: Array) -> bool:
    return not (is_finite := np.isfinite(new)).all() and bool((~is_finite & np.isfinite(old)).any())


class Trainer:
    """Carries the state of `step`, which `grad(model, optimizer=...)` made, from one batch to the next.

    The step runs on onnxruntime, unless it is a `Compiled`.
    `state` holds the weights and the optimizer's state by name. `initial` gives other first values than the
    model's, such as a saved adapter. `learning_rate` may be changed between steps.
    """

    def __init__(
        self,
        model: ModelLike,
        step: ModelLike | Compiled,
        *,
        learning_rate: float = 1e-3,
        initial: Mapping[str, npt.ArrayLike] | PathLike | None = None,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
        session_options: Any = None,
    ) -> None:
        self.learning_rate = learning_rate
        if isinstance(step, Compiled):
            self._stepper = steppers.of_compiled(step)
        else:
            providers = [providers] if isinstance(providers, str) else providers
            self._stepper = steppers.on_onnxruntime(Source.open(step).model(), providers, session_options)
        self._file, self._types, outputs = self._stepper.file, self._stepper.inputs, self._stepper.outputs
        carried = [name for name in self._types if name + UPDATED in outputs]
        if STEP not in carried:
            raise ModelError.about(self._file, "it updates no weights; make it with grad's option optimizer")
        fixed = [name for name in self._stepper.fixed if name + UPDATED in outputs]
        if fixed:
            raise ModelError.about(self._file, f"its weight '{fixed[0]}' was compiled as a constant; run grad again")
        recipe = read_recipe(self._stepper.recipe, self._file)
        self._assembly = Assembly(model, recipe, set(carried), is_untangled=UNTANGLED in outputs)
        given = {} if initial is None else initial if isinstance(initial, Mapping) else npz.read(initial)
        self.state = self._initial_state(carried, given)
        internal = {name + end for name in carried for end in (UPDATED, GRAD)} | {UNTANGLED}
        self._results = [name for name in dict.fromkeys(outputs) if name not in internal]

    def step(self, feeds: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """Train on one batch. Returns the model's own outputs and its loss, from before the update.

        If the step is not finite, it raises `Error` and changes nothing.
        """
        _check_batch(self._stepper, feeds, {*self.state, LEARNING_RATE})
        arrays = _checked(
            self._stepper, self._file, {**feeds, **self.state, LEARNING_RATE: np.float32(self.learning_rate)}
        )
        results = self._stepper.run([*self._results, *(name + UPDATED for name in self.state)], arrays)
        own_results, state = dict(zip(self._results, results, strict=False)), results[len(self._results) :]
        is_skipped = own_results.pop(SKIPPED, None)  # the steps of version 0.1 do not check themselves
        if any(map(_is_spoilt, self.state.values(), state)) if is_skipped is None else is_skipped:
            problem = "this batch gives NaN or an infinity, so the weights and the state stay as they were"
            raise ModelError.about(self._file, f"{problem}; check the batch and the learning rate")
        if sum(x.nbytes for x in state) < sum(getattr(x, "nbytes", 0) for x in own_results.values()):
            state = [x.copy() for x in state]  # a module's outputs share one block, which this would hold on to
        self.state = dict(zip(self.state, state, strict=True))
        return own_results

    def evaluate(self, feeds: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """The model's outputs and its loss in inference mode, with the weights as they are now. Nothing changes."""
        runner, weights = self._evaluator, self._assembly.with_copies(self.state)
        _check_batch(runner, feeds, weights)
        arrays = _checked(runner, runner.file, {**feeds, **{x: weights[x] for x in runner.inputs if x in weights}})
        return dict(zip(runner.outputs, runner.run([*runner.outputs], arrays), strict=True))

    @functools.cached_property
    def _evaluator(self) -> steppers.Stepper:
        return self._stepper.alike(self._assembly.to_evaluate(self.state))

    def trained_model(self, *, training: bool = False, merge: bool = True) -> ModelProto:
        """A copy of the model with the weights as they are now. It predicts as after PyTorch's `eval()`.

        With `training`, it stays in the mode that it is in. With `merge`, adapters are added to their weights wherever
        that is exact.
        """
        return self._assembly.trained(self.state, training=training, merge=merge).proto

    def save_adapter(self, path: PathLike) -> None:
        """Write only the adapters and the new head, as an .npz file that `initial` takes."""
        if not self._assembly.new:
            raise UsageError("this step has no adapter and no new head; call save or trained_model")
        npz.write(path, {name: self.state[name] for name in self._assembly.new})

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
        state = _checked(self._stepper, str(path), {name: arrays[name] for name in self.state})
        self.state, self.learning_rate = state, float(arrays[LEARNING_RATE].item())

    def _initial_state(self, names: Sequence[str], given: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        check_names(self._file, given, [name for name in names if name in given])
        first, state = self._assembly.first, dict[str, Array]()
        for name in names:
            owner = name.rpartition(".")[0]
            if name in given or name in first:
                stored = first.pop(name, None)
                state[name] = np.array(given[name]) if name in given else np.asarray(stored)
            elif name == STEP or owner in state:
                state[name] = np.zeros(() if name == STEP else state[owner].shape, self._types[name].dtype)
            else:
                raise ModelError.about(self._assembly.file, f"it has no initializer '{name}'; give that in `initial`")
        return _checked(self._stepper, self._assembly.file, state)


def _check_batch(runner: steppers.Stepper, feeds: Collection[str], ours: Collection[str]) -> None:
    own = [name for name in runner.inputs if name not in ours]
    check_names(runner.file, feeds, [name for name in own if name in feeds or name not in runner.optional])


def _checked(runner: steppers.Stepper, file: str, given: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
    arrays = {name: np.asarray(value) for name, value in given.items()}
    for name, array in arrays.items():
        check_feed(file, name, array, runner.inputs[name].dtype, runner.inputs[name].shape)
    return {name: array.astype(runner.inputs[name].dtype, copy=False) for name, array in arrays.items()}
