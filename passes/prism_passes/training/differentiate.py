"""The pass behind `grad`: from a model to one that also returns gradients, and on request updated weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import prism_passes.training.standard_losses  # noqa: F401  (registers them)
from prism_passes.dialect import ceil_mode
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError
from prism_passes.rewrite.tensor import constant
from prism_passes.rules.idioms.sizes import zeros_like
from prism_passes.rules.loss import LOSSES
from prism_passes.training import activity, embeddings, optimizers, parameters, rewrites, sharing, stability
from prism_passes.training.backward import Backward
from prism_passes.training.emission import Emitter
from prism_passes.training.layers import is_made_up
from prism_passes.training.losses import attach_loss
from prism_passes.training.origins import Loaders
from prism_passes.training.ports import Ports, float_value, named_values
from prism_passes.training.transposes import absorb_transposes
from prism_passes.transforms import decompose as decomposition
from prism_passes.transforms import input_shapes
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.propagation import propagate
from prism_passes.transforms.recompose import recompose
from prism_passes.transforms.request import Request
from prism_passes.transforms.sequences import resolve_sequences
from prism_passes.transforms.shape_inference import check_shapes, infer_shapes

GRAD = "_grad"
UNTANGLED = "optimizer.untangled"
"""A step has this output if it trains other weights than the model stores; see sharing.py."""


@dataclass(frozen=True)
class GradientRequest:
    of: str | None = None
    wrt: Sequence[str] | None = None
    frozen: Sequence[str] = ()
    padding_idx: Mapping[str, int] = field(default_factory=dict)
    mask_padding: Collection[str] = ()
    scale_grad_by_freq: Collection[str] = ()
    loss: str | None = None
    loss_options: Mapping[str, Any] = field(default_factory=dict)
    optimizer: str | None = None
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    weights_as_stored: bool = False


@dataclass(frozen=True)
class Stored:
    """What the model's file knows about its initializers."""

    loaders: Loaders = field(default_factory=dict)
    frozen: Collection[str] | None = None
    """A model that lists these trains all the others, scalars too."""
    changes: rewrites.Changes = field(default_factory=dict)


@dataclass(frozen=True)
class Differentiated:
    program: Program
    of: str
    parameters: list[str]
    new_inputs: list[str]
    """Labels and seed."""
    notes: list[str]
    ties: list[sharing.Tie]


def differentiate(read: Callable[[], Program], request: GradientRequest, stored: Stored) -> Differentiated:
    """The model keeps its opset, unless that lacks what its gradient needs."""

    def prepared(program: Program) -> Program:
        inline_functions(program)
        stability.restore_relus(program)
        input_shapes.fix(program, request.input_shapes)
        return program

    stored = replace(stored, changes=rewrites.noted(program := read()))
    prepared(program)
    if _has_miscounted_pool(program):  # a runtime's own inference would reject the sizes in the gradient
        return _differentiate(program, request, stored, ceil_mode.CORRECTED_IN)
    is_old = program.opsets.get("", 1) < ROOMY_OPSET
    try:
        return _differentiate(program, request, stored, None)
    except ModelError as error:
        if not is_old or "opset" not in str(error):  # a refusal for want of a newer one says so
            raise
    return _differentiate(prepared(read()), request, stored, ROOMY_OPSET)


def _has_miscounted_pool(program: Program) -> bool:
    pools = [node for node in program.walk() if ceil_mode.is_miscounted(node.operator) and node.attribute("ceil_mode")]
    if pools:
        infer_shapes(program)
    return any(map(ceil_mode.drops_a_window, pools))


def _differentiate(program: Program, request: GradientRequest, stored: Stored, opset: int | None) -> Differentiated:
    optimizer = optimizers.configured(request.optimizer, request.optimizer_options) if request.optimizer else None
    untangled = sharing.Untangled() if request.weights_as_stored else sharing.untangle(program, stored.loaders)
    propagate(program)
    check_shapes(program.main)
    of, result, _ = float_value(program, request.of)
    if of not in program.main.result_names:
        program.main.add_result(result, of)
    chosen = _chosen(program, request, stored, {tie.copy: tie.original for tie in untangled.ties})
    if doubt := next((untangled.doubts[name] for name in chosen if name in untangled.doubts), None):
        problem = f"the export does not show whether {doubt} are one parameter or two"
        remedy = "export with onnx_prism.torch.export, or give --weights-as-stored"
        raise ModelError.about(program.file, f"{problem}; {remedy}")
    ties = [tie for tie in untangled.ties if tie.original in chosen]
    sharing.tie(program, ties)
    if optimizer:
        _carry(program, optimizers.batch_statistics(program))
    parameters.hide_contents(program, chosen)
    notes = [f"its gradient needs opset {opset}, which the model now has"] if opset else []
    _remove(program, decomposition.private_operators(program), opset)
    resolve_sequences(program, lambda _: False)
    new_inputs = []
    if request.loss:
        labels, of = attach_loss(program, request.loss, of, request.loss_options)
        new_inputs.append(labels)
    if chosen.keys() <= parameters.sources(program).keys():  # fusing would lose an inner value
        recompose(program, LOSSES)  # only the gradient of a whole loss is exactly 0 in ignored rows
        propagate(program)
        stability.stabilize(program)
    propagate(program)
    embeddings.apply_options(program, request.padding_idx, request.mask_padding, request.scale_grad_by_freq)

    emitter = Emitter(program)
    gradients = _gradients(emitter, of, chosen, new_inputs)
    ports, values = Ports(program), named_values(program)
    for name, gradient in gradients.items():
        if program.producer(gradient) and program.constant(gradient) is None:
            program.set_type(gradient, program.spelling(values[name]))
        ports.add_output(name + GRAD, gradient, program.main.dim_names.get(name))
    if optimizer:
        outputs = program.main.body.results[-len(gradients) :]
        weights = [optimizers.as_input(program, values[name]) for name in gradients]
        loss = None if of + GRAD in new_inputs else values[of]
        optimizers.add_updates(Emitter(program), optimizer, dict(zip(weights, outputs, strict=True)), loss)
        if untangled.has_new_weights or ties:
            Ports(program).add_output(UNTANGLED, *emitter.apply(lambda: constant(True), [], UNTANGLED))
    absorb_transposes(program)
    _remove(program, LOSSES)
    notes += [f"the result {caveat}" for caveat in emitter.caveats]
    return Differentiated(program, of, list(gradients), new_inputs, notes, ties)


def _remove(program: Program, names: Collection[str], opset: int | None = None) -> None:
    decomposition.decompose(program, Request(ops=frozenset(names), opset=opset, loss_form="gather"))


def _chosen(program: Program, request: GradientRequest, stored: Stored, tied: Mapping[str, str]) -> dict[str, bool]:
    """The names to differentiate by, and for each whether it gets an output even if no gradient reaches it."""
    changes, sources, as_stored = stored.changes, parameters.sources(program), request.weights_as_stored
    settings = parameters.settings(program, as_stored=as_stored).union(changes.get(rewrites.FROZEN, ()))
    fixed, with_scalars = settings.union(stored.frozen or ()), stored.frozen is not None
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


def _gradients(emitter: Emitter, of: str, chosen: Mapping[str, bool], new_inputs: list[str]) -> dict[str, Value]:
    program = emitter.program

    def ends() -> tuple[Value, list[Value]]:
        values = named_values(program)
        if lost := [name for name, is_required in chosen.items() if is_required and name not in values]:
            raise ModelError.about(program.file, f"'{lost[0]}' is folded away; differentiate by a value next to it")
        return values[of], [values[name] for name in chosen if name in values]

    result, sources = ends()
    active, varied = activity.active_nodes(program, sources, result), activity.varied_values(program, sources)
    blockers = activity.make_differentiable(program, active, varied, propagate(program))
    result, sources = ends()
    activity.complete_outputs(activity.active_nodes(program, sources, result))
    result, sources = ends()
    values = named_values(program)
    backward, tensor = Backward(emitter, sources, blockers), program.tensor_type(result)
    assert tensor is not None
    if tensor.rank == 0:
        (seed,) = emitter.apply(lambda: constant(1, tensor.dtype), [], of + GRAD)
    else:
        seed = Ports(program).add_input(of + GRAD, tensor, program.main.dim_names.get(of))
        new_inputs.append(of + GRAD)
    reached, gradients = backward.run(result, seed), {}
    for name, is_required in chosen.items():
        if name in values and values[name] in reached:
            gradients[name] = reached[values[name]]
        elif is_required:
            (gradients[name],) = emitter.apply(zeros_like, [values[name]], name + GRAD)
            program.warn(f"no gradient of '{of}' reaches '{name}', so '{name}{GRAD}' is zeros")
    if not gradients:
        remedy = "name the inputs or initializers to differentiate by with --wrt"
        raise ModelError.about(program.file, f"the gradient of '{of}' reaches no float weight; {remedy}")
    return gradients
