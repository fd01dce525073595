"""Putting trained weights back into their model, with the adapters and the head that `grad` gave it."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Mapping

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source, format_of
from onnx_prism.training.evaluation import for_evaluation
from prism_passes.autodiff.adapters import Adapt, Adapted
from prism_passes.autodiff.differentiate import RECIPE, Grad
from prism_passes.autodiff.hidden_weights import ExposeWeights
from prism_passes.autodiff.losses import AttachLoss
from prism_passes.autodiff.sharing import Tie, Untangled, untangle
from prism_passes.dialect.annotations import TRAINING
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, UsageError


def read_recipe(text: str | None, file: str) -> Grad:
    try:
        return Grad(**{name: value for name, value in json.loads(text or "{}").items() if name in RECIPE})
    except (AttributeError, ValueError, UsageError):
        raise ModelError.about(file, f"its metadata {TRAINING} is damaged; run grad again") from None


def _shelved(model: ModelLike, source: Source, owner: object) -> Callable[[], Source]:
    """A file waits in a temporary copy, since the step has the frozen weights and the state has the others."""
    if isinstance(model, ModelProto) or not os.path.isfile(model):
        return lambda: source
    shelf = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, shelf.close)
    with open(model, "rb") as file:
        shutil.copyfileobj(file, shelf)

    def reopen() -> Source:
        shelf.seek(0)
        return Source.of_bytes(shelf.read(), str(model), format_of(model))

    return reopen


class Assembly:
    def __init__(self, given: ModelLike, recipe: Grad, carried: Collection[str], *, is_untangled: bool) -> None:
        self._recipe, self._carried, self._is_untangled, self._ties = recipe, carried, is_untangled, list[Tie]()
        model, adapt = self._untangled(source := Source.open(given, in_place=True)), self._adapt(omits_merged=False)
        new = adapt.run(Source(model.file, model).program()).weights if adapt else {}
        self.new = [name for name in new if name in carried]
        """The adapters and the head."""
        stored = (tensor for tensor in model.proto.graph.initializer if tensor.name in carried)
        self.first = {tensor.name: np.array(model.array(tensor)) for tensor in stored} | new
        """The weights as they start, for the state to take over."""
        self.file, self._reopen = model.file, _shelved(given, source, self)

    def _untangled(self, source: Source) -> Model:
        """With each weight that the step trains as an initializer of the main graph."""
        if not self._is_untangled:
            return source.model()
        exposed = ExposeWeights(self._carried).run(program := source.program())
        untangled = Untangled() if self._recipe.weights_as_stored else untangle(program)
        self._ties = untangled.ties
        return source.export(program) if exposed or untangled.has_new_weights else source.model()

    def _adapt(self, *, omits_merged: bool) -> Adapt:
        recipe = self._recipe
        return Adapt(recipe.lora, recipe.lora_options, recipe.head, recipe.of, omits_merged)

    def _model(self, state: Collection[str], *, training: bool, merge: bool) -> tuple[Model, Adapted]:
        model = self._untangled(self._reopen())
        model = model.copy() if training else for_evaluation(model, state)
        if not (adapt := self._adapt(omits_merged=merge)):
            return model, Adapted()
        adapted = adapt.run(program := (source := Source(model.file, model)).program())
        if lost := set(self.new) - adapted.weights.keys():
            problem = f"its graph for evaluation has no place for '{min(lost)}'"
            raise ModelError.about(self.file, f"{problem}; call trained_model(training=True)")
        return source.export(program), adapted

    def with_copies(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """And the weights that are tied to these."""
        ties = (tie for tie in self._ties if tie.original in state)
        return {**state, **{x.copy: state[x.original].T if x.is_transposed else state[x.original] for x in ties}}

    def trained(self, state: Mapping[str, Array], *, training: bool, merge: bool) -> Model:
        (trained, adapted), weights = self._model(state, training=training, merge=merge), self.with_copies(state)
        graph = trained.proto.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for each in adapted.merges if merge else ():
            before = weights[each.weight] if each.weight in weights else trained.array(stored[each.weight])
            weights[each.weight] = before + each.change(adapted.weights | weights)
        given = [info.name for info in graph.input if info.name in weights and info.name not in stored]
        for name, tensor in (stored | {name: graph.initializer.add() for name in given}).items():
            if name in weights:
                new = numpy_helper.from_array(np.asarray(weights[name]), name)
                new.MergeFrom(TensorProto(doc_string=tensor.doc_string or None, metadata_props=tensor.metadata_props))
                tensor.CopyFrom(new)
        trained.embed_external_data()
        return trained

    def to_evaluate(self, state: Mapping[str, Array]) -> Model:
        """In inference mode, with the loss, and with the weights that change as inputs."""
        (model, _), recipe, weights = (
            self._model(state, training=False, merge=False),
            self._recipe,
            self.with_copies(state),
        )
        graph = model.proto.graph
        inputs = {info.name for info in graph.input}
        for index in reversed(range(len(graph.initializer))):
            if (tensor := graph.initializer[index]).name in weights:
                if tensor.name not in inputs:
                    graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
                del graph.initializer[index]
        if recipe.loss is None:
            return model
        AttachLoss(recipe.loss, recipe.of, recipe.loss_options).run(
            program := (source := Source(model.file, model)).program()
        )
        return source.export(program)
