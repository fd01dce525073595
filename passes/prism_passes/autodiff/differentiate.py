"""The pass behind `grad`: from a model to one that also returns gradients, and on request updated weights."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import prism_passes.autodiff.losses  # noqa: F401  (registers them)
from prism_passes.analysis.propagation import analyze, check_shapes
from prism_passes.autodiff import embeddings, frozen_weights, optimizers, parameters, rewrites, sharing, stability
from prism_passes.autodiff.adapters import Adapt
from prism_passes.autodiff.backward import prepare, vjp
from prism_passes.autodiff.codes import OpenQuantizedProducts
from prism_passes.autodiff.emission import AbsorbTransposes, Emitter, Ports, float_value, named_values
from prism_passes.autodiff.hidden_weights import ExposeWeights
from prism_passes.autodiff.losses import AttachLoss
from prism_passes.autodiff.origins import is_made_up
from prism_passes.dialect import ceil_mode
from prism_passes.dialect.annotations import FROZEN, TRAINING, UPDATED
from prism_passes.dialect.operators import LOSSES
from prism_passes.dialect.program import Program, Value
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite import constant
from prism_passes.rules.idioms import zeros_like
from prism_passes.transforms.decompose import Decompose
from prism_passes.transforms.passes import Pass, run_all
from prism_passes.transforms.recompose import Recompose
from prism_passes.transforms.request import private_operators
from prism_passes.transforms.sequences import ResolveSequences
from prism_passes.transforms.shapes import FixInputShapes

GRAD = "_grad"
UNTANGLED = "optimizer.untangled"
"""A step has this output if it trains other weights than the model stores; see sharing.py and hidden_weights.py."""
RECIPE = "of", "loss", "loss_options", "lora", "lora_options", "head", "weights_as_stored"


@dataclass(frozen=True)
class Differentiated:
    of: str
    parameters: list[str]
    gradients: list[str]
    """The output for each."""
    new_inputs: list[str]
    """Labels and seed."""
    notes: list[str]
    ties: list[sharing.Tie]


@dataclass(frozen=True)
class Grad(Pass[Differentiated], name="grad"):
    """Add gradients, and on request a loss and an optimizer, as `onnx-prism grad` does."""

    of: str | None = None
    wrt: Sequence[str] | None = None
    frozen: Sequence[str] = ()
    padding_idx: Mapping[str, int] = field(default_factory=dict)
    mask_padding: Sequence[str] = ()
    scale_grad_by_freq: Sequence[str] = ()
    loss: str | None = None
    loss_options: Mapping[str, Any] = field(default_factory=dict)
    optimizer: str | None = None
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    optimizer_groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    lora: Sequence[str] = ()
    lora_options: Mapping[str, Any] = field(default_factory=dict)
    head: Mapping[str, Any] = field(default_factory=dict)
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    weights_as_stored: bool = False
    opset: int | None = None
    """To move to first, if the model's own lacks what its gradient needs."""

    def __post_init__(self) -> None:
        for name in "wrt", "frozen", "mask_padding", "scale_grad_by_freq", "lora":
            if (names := getattr(self, name)) is not None:
                object.__setattr__(self, name, _listed(name, names))
        for name in "padding_idx", "loss_options", "optimizer_options", "optimizer_groups", "lora_options", "head":
            if not isinstance(given := getattr(self, name), Mapping):
                raise UsageError(f"{name} must be a dict, not {type(given).__name__}")
        for name in "loss_options", "optimizer_options", "optimizer_groups", "lora_options":
            if getattr(self, name) and not getattr(self, owner := name.partition("_")[0]):
                raise UsageError(f"{name.partition('_')[2]} for the {owner} need --{owner}")

    def apply(self, program: Program) -> Differentiated:
        optimizer = (
            optimizers.configured(self.optimizer, self.optimizer_options, self.optimizer_groups)
            if self.optimizer
            else None
        )
        changes = rewrites.noted(program)
        exposed = ExposeWeights(self.wrt or ()).run(program)
        for names in changes.values():
            names += [new for new, old in exposed.items() if new != old and old in names]
        run_all([stability.RestoreRelus(), FixInputShapes(self.input_shapes)], program)
        check_shapes(program)
        OpenQuantizedProducts().run(program)
        # A runtime's own inference would reject the sizes in such a pool's gradient.
        opset = ceil_mode.CORRECTED_IN if any(map(ceil_mode.drops_a_window, program.walk())) else self.opset
        of, chosen, untangled = self._choose(program, changes)
        groups = [
            parameters.matching(program, [x], "--optimizer-group", chosen.keys() & parameters.sources(program), (), ())
            for x in self.optimizer_groups
        ]
        opset = _standardize(program, opset)
        new_inputs: list[str] = []
        if self.loss:
            new_inputs, of = AttachLoss(self.loss, of, self.loss_options).run(program)
        if chosen.keys() <= parameters.sources(program).keys():  # fusing would lose an inner value
            # Only the gradient of a whole loss is exactly 0 in ignored rows.
            run_all([Recompose(LOSSES), stability.Stabilize()], program)
        analyze(program)
        embeddings.apply_options(program, self.padding_idx, self.mask_padding, self.scale_grad_by_freq)
        gradients, seeds, notes = Backward(of, chosen).run(program)
        if optimizer:
            values, emitter = named_values(program), Emitter(program)
            updates = {optimizers.as_input(program, values[name]): values[x] for name, x in gradients.items()}
            optimizers.add_updates(emitter, optimizer, updates, None if seeds else values[of], groups)
            recipe = {name: getattr(self, name) for name in RECIPE}
            program.metadata[TRAINING] = json.dumps(recipe, default=lambda x: np.asarray(x).tolist())
            if exposed or untangled.has_new_weights or untangled.ties:
                Ports(program).add_output(UNTANGLED, *emitter.apply(lambda: constant(True), [], UNTANGLED))
        run_all(
            [AbsorbTransposes(), frozen_weights.DequantizeForEachUse(), Decompose(ops=LOSSES, loss_form="gather")],
            program,
        )
        moved = [f"its gradient needs opset {opset}, which the model now has"] if opset else []
        return Differentiated(
            of, [*gradients], [*gradients.values()], new_inputs + seeds, [*moved, *notes], untangled.ties
        )

    def _choose(self, program: Program, changes: rewrites.Changes) -> tuple[str, dict[str, bool], sharing.Untangled]:
        """The value to differentiate, the parameters, and how those differ from what the model stores."""
        untangled = sharing.Untangled() if self.weights_as_stored else sharing.untangle(program)
        adapt = Adapt(self.lora, self.lora_options, self.head, self.of)
        new = [*adapt.run(program).weights] if adapt else []
        request = replace(self, wrt=[*new, *(self.wrt or ())]) if self.lora or self.wrt is not None else self
        untangled.ties = [tie for tie in untangled.ties if not self.head or tie.copy in program.names.values()]
        analyze(program)
        of, result, _ = float_value(program, self.of)
        if of not in program.main.result_names:
            program.main.add_result(result, of)
        chosen = _chosen(program, request, changes, {tie.copy: tie.original for tie in untangled.ties})
        if doubt := next((untangled.doubts[name] for name in chosen if name in untangled.doubts), None):
            problem = f"the export does not show whether {doubt} are one parameter or two"
            remedy = "export with onnx_prism.torch.export, or give --weights-as-stored"
            raise ModelError.about(program.file, f"{problem}; {remedy}")
        untangled.ties = [tie for tie in untangled.ties if tie.original in chosen]
        sharing.tie(program, untangled.ties)
        if self.optimizer:
            _carry(program, optimizers.batch_statistics(program))
        parameters.hide_contents(program, chosen)
        return of, chosen, untangled


def _standardize(program: Program, opset: int | None) -> int | None:
    """Remove the private operators. Returns the opset, if the model has had to move."""
    private = private_operators(program)
    if any(map(frozen_weights.has_standard_form, program.walk())):
        if max(opset or 0, program.opsets[""]) < frozen_weights.FIRST_OPSET_WITH_BLOCKS:
            opset = frozen_weights.FIRST_OPSET_WITH_BLOCKS
        others = Decompose(ops=private - {frozen_weights.LOW_BIT_PRODUCT}, opset=opset, loss_form="gather")
        run_all([others, frozen_weights.StandardizeLowBits()], program)
    run_all([Decompose(ops=private, opset=opset, loss_form="gather"), ResolveSequences()], program)
    return opset


def _listed(option: str, names: object) -> list[str]:
    listed = [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise UsageError(f"{option} must be a name or a list of names")
    return list(map(str, listed))


def _frozen_by_the_export(program: Program) -> list[str] | None:
    """A model that lists these trains all the others, scalars too."""
    try:
        return _listed(FROZEN, json.loads(program.metadata[FROZEN])) if FROZEN in program.metadata else None
    except (ValueError, UsageError):
        raise ModelError.about(program.file, f"its metadata {FROZEN} is not a JSON list of names; correct it") from None


def _chosen(program: Program, request: Grad, changes: rewrites.Changes, tied: Mapping[str, str]) -> dict[str, bool]:
    """The names to differentiate by, and for each whether it gets an output even if no gradient reaches it."""
    listed, sources, as_stored = _frozen_by_the_export(program), parameters.sources(program), request.weights_as_stored
    settings = parameters.settings(program, as_stored=as_stored).union(changes.get(rewrites.FROZEN, ()))
    fixed, with_scalars = settings.union(listed or ()), listed is not None
    weights = [x for x in parameters.weights(program, with_scalars=with_scalars, as_stored=as_stored) if x not in fixed]
    tensors, scalars = (changes.get(key, []) for key in (rewrites.FOLDED, rewrites.FOLDED_SCALARS))
    folded = [*tensors, *scalars]
    left_out = parameters.matching(program, request.frozen, "--frozen", weights, folded, request.wrt or ())
    frozen = {tied.get(name, name) for name in left_out}
    lost = [name for name in (folded if with_scalars else tensors) if name not in fixed]
    if request.wrt is None:
        wanted = dict.fromkeys([*weights, *lost], False)
    else:
        matches = parameters.matching(program, request.wrt, "--wrt", weights, folded, request.frozen)
        wanted = {name: is_full for name, is_full in matches.items() if is_full or name not in settings}
        if set(request.wrt) - matches.keys():  # a folded weight has no layer any more, so any glob may mean it
            wanted |= dict.fromkeys(filter(is_made_up, lost), False)
    chosen: dict[str, bool] = {}
    for name, is_required in wanted.items():
        if (original := tied.get(name, name)) not in frozen:
            chosen[original] = chosen.get(original, False) or is_required
    carried = [name for name in folded if request.optimizer and name + UPDATED in program.main.result_names]
    affected = {*chosen, *carried, *(copy for copy, original in tied.items() if original in chosen)}
    rewrites.require_unchanged(program, changes, affected, has_inner_values=not chosen.keys() <= {*sources, *folded})
    return chosen


def _carry(program: Program, statistics: Mapping[str, Value | None]) -> None:
    """An initializer with an output `NAME.updated` is state that the forward pass itself changes."""
    stored, ports = parameters.initializers(program), Ports(program)
    for name, updated in statistics.items():
        if updated is not None and name in stored and not ports.is_taken(name + UPDATED):
            ports.add_output(name + UPDATED, updated)
    for name, value in stored.items():
        if name + UPDATED in program.main.result_names:
            optimizers.as_input(program, value)


@dataclass(frozen=True)
class Backward(Pass[tuple[dict[str, str], list[str], list[str]]]):
    """Add an output for each gradient. Reports those by parameter, any input for the seed, and approximations."""

    of: str
    chosen: Mapping[str, bool]
    name = "backward"

    def apply(self, program: Program) -> tuple[dict[str, str], list[str], list[str]]:
        prepared = prepare(program.main.body, lambda: self._ends(program), emitter := Emitter(program))
        of, values, ports = self.of, named_values(program), Ports(program)
        tensor = program.tensor_type(values[of])
        assert tensor is not None
        seeds, outputs = [] if tensor.rank == 0 else [ports.free_name(of + GRAD)], {}
        if not seeds:
            (seed,) = emitter.apply(lambda: constant(1, tensor.dtype), [], of + GRAD)
        else:
            seed = ports.add_input(seeds[0], tensor, program.main.dim_names.get(of))
        sources = {name: values[name] for name in self.chosen if name in values}
        reached = vjp(program.main.body, sources.values(), {values[of]: seed}, emitter, prepared)
        gradients = {
            name: reached.get(value) for name, value in sources.items() if value in reached or self.chosen[name]
        }
        if not gradients:
            remedy = "name the inputs, initializers or Constants to differentiate by with --wrt"
            raise ModelError.about(program.file, f"the gradient of '{of}' reaches no float weight; {remedy}")
        for name, gradient in gradients.items():
            outputs[name] = ports.free_name(name + GRAD)
            if gradient is None:
                (gradient,) = emitter.apply(zeros_like, [values[name]], name + GRAD)
                program.warn(f"no gradient of '{of}' reaches '{name}', so '{outputs[name]}' is zeros")
            if program.producer(gradient) and program.constant(gradient) is None:
                program.set_type(gradient, program.spelling(values[name]))
            ports.add_output(outputs[name], gradient, program.main.dim_names.get(name))
        return outputs, seeds, [f"the result {caveat}" for caveat in emitter.caveats]

    def _ends(self, program: Program) -> tuple[list[Value], list[Value]]:
        values = named_values(program)
        if lost := [name for name, is_required in self.chosen.items() if is_required and name not in values]:
            raise ModelError.about(program.file, f"'{lost[0]}' is folded away; differentiate by a value next to it")
        return [values[name] for name in self.chosen if name in values], [values[self.of]]
