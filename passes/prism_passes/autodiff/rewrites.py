"""A rewrite keeps what a model computes, but not always its gradients. It notes those it changes, for `grad`."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager

from prism_passes.autodiff import origins, parameters, sharing
from prism_passes.autodiff.embeddings import has_options, is_look_up
from prism_passes.autodiff.origins import is_made_up
from prism_passes.autodiff.stability import is_relu, logarithms_of
from prism_passes.dialect.annotations import GRADIENTS, UPDATED, annotate, annotation, is_stop
from prism_passes.dialect.operators import LOSSES
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import ModelError
from prism_passes.transforms.training_operators import note_aten_options

Changes = dict[str, list[str]]
"""Names of inputs and initializers, under one of the next three keys, or under what has been replaced behind them."""
FROZEN, FOLDED, FOLDED_SCALARS = "frozen", "folded", "folded scalars"

_Identity = tuple[Hashable, str]
_KINKED = {
    *("Abs", "Ceil", "Clip", "Elu", "Floor", "FusedConv", "FusedGemm", "GlobalLpPool", "GlobalMaxPool", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "LpNormalization", "LpPool", "Max", "MaxPool", "Min", "Mod", "Normalizer", "PRelu"),
    *("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMin", "Relu", "Round", "Selu", "Sign"),
}
"""Where these have no derivative, their decompositions have another gradient than they do."""
_OPAQUE = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual", "Shape", "Size"}
_IN_TRAINING = "BatchNormalization in training mode"


@contextmanager
def noting_changes(program: Program) -> Iterator[None]:
    """Around a rewrite whose result is handed to the user."""
    note_aten_options(program)
    changes = defaultdict(list, earlier := noted(program))
    sources, settings = parameters.sources(program), parameters.settings(program)
    small = {name: value for name, value in sources.items() if program.constant(value) is not None}
    scalars = {name for name, x in small.items() if program.shape(x) == ()}.difference(parameters.weights(program))
    single = {name for name, x in small.items() if set(program.shape(x) or ()) <= {1}}
    earlier_readers = _readers(program, {x: small[x] for x in small if x not in scalars or not is_made_up(x)})
    old_nodes = set(program.main.body.walk(structural=True)) if earlier_readers else set()
    owner_counts = {name: len(owners) for name, (_, owners) in sharing.merged(program).items()}
    fragile = list(_fragile(program, sources))
    yield
    _name_initializers(program)
    remaining, lost = parameters.sources(program), defaultdict[str, int](int)
    kinds = {"Gather", "Max", *(kind for node, (_, kind), *_ in fragile if node.erased)}
    survivors = {_identity(node) for node in program.walk() if node.operator.kind in kinds}
    for node, identity, what, reached in fragile:
        if node.erased and identity not in survivors:
            lost[what] |= reached
    for what, reached in lost.items():
        changes[what] += (name for bit, name in enumerate(sources) if reached >> bit & 1)
    readers = _readers(program, {name: remaining[name] for name in earlier_readers if name in remaining})
    sizes = _new_constant_sizes(program, old_nodes) if readers else {}
    merged = sharing.merged(program) if owner_counts else {}
    for name, earlier_ones in earlier_readers.items():
        is_unmarked = name in owner_counts and (name not in merged or len(merged[name][1]) < owner_counts[name])
        is_carried = name + UPDATED in program.main.result_names
        # A weight that is still read may be folded in part. A rule's own numbers are mostly scalars.
        now, least = readers.get(name, set()), 1 if name in single else 2
        is_folded = len(now) < len(earlier_ones) or any(sizes.get(each, 0) >= least for each in now)
        if (is_folded or is_unmarked) and (is_carried or name not in settings):
            changes[FOLDED_SCALARS if name in scalars else FOLDED].append(name)
    added = parameters.initializers(program).keys() - sources.keys()
    changes[FROZEN] += sorted((added | settings).intersection(remaining) - parameters.settings(program))
    if earlier or any(changes.values()):
        _write(program, {key: list(dict.fromkeys(names)) for key, names in changes.items() if names})


def noted(program: Program) -> Changes:
    changes: Changes = {}
    for text in dict.fromkeys(filter(None, (annotation(node, GRADIENTS) for node in program.main.body.nodes()))):
        try:
            for key, names in json.loads(text).items():
                changes[key] = [*changes.get(key, ()), *map(str, names)]
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise ModelError.about(program.file, f"its metadata {GRADIENTS} is damaged; decompose it again") from None
    return changes


def require_unchanged(program: Program, changes: Changes, names: Collection[str], has_inner_values: bool) -> None:
    for key, changed in changes.items():
        lost, is_folded = [name for name in changed if name in names], key in (FOLDED, FOLDED_SCALARS)
        if key != FROZEN and (lost or (has_inner_values and not is_folded)):
            cause = "folded a weight into a constant" if is_folded else f"replaced {key}"
            problem = f"decompose has {cause}, which changes the gradient of '{(lost or changed)[0]}'"
            raise ModelError.about(program.file, f"{problem}; run grad on the original, and decompose its result")


def _write(program: Program, changes: Changes) -> None:
    """On one node: a new one if there is any."""
    nodes = [node for node in program.main.body.nodes() if not node.is_initializer]
    for node in nodes:
        annotate(node, GRADIENTS, None)
    if nodes:
        annotate(max(nodes, key=lambda x: (not x.is_a("Constant"), x.source is None)), GRADIENTS, json.dumps(changes))


def _name_initializers(program: Program) -> None:
    """Some targets take a constant only as an initializer."""
    taken = {*program.names.values(), *program.main.result_names}
    free = (name for number in itertools.count() if (name := f"constant_{number}") not in taken)
    for node in program.main.body.walk():
        if node.is_initializer and node.results[0] not in program.names:
            program.names[node.results[0]] = next(free)


def _new_constant_sizes(program: Program, old_nodes: Collection[Node]) -> dict[Hashable, int]:
    """For each rewrite, the elements of the largest float constant that it has brought."""
    new = {node for node in program.main.body.walk(structural=True) if node not in old_nodes}
    sizes = dict[Hashable, int]()
    for node in new:
        if node.is_a("Constant") and (tensor := parameters.float_type(program, node.results[0])):
            for lineage in map(_lineage, new.intersection(program.users(node.results[0]))):
                sizes[lineage] = max(sizes.get(lineage, 0), math.prod(x or 0 for x in tensor.shape or ()))
    return sizes


def _readers(program: Program, weights: Mapping[str, Value]) -> dict[str, set[Hashable]]:
    """Which of the original nodes combine each weight with something that is not constant."""
    constants = set[Value]()
    for node in program.main.body.walk(structural=True) if weights else ():
        if not node.region_count and constants.issuperset(node.operands):
            constants.update(node.results)
    found = {}
    for name, weight in weights.items():
        pending, seen, readers = [weight], {weight}, set[Hashable]()
        while pending:
            for node in program.users(pending.pop()):
                if node.is_a("Shape", "Size"):
                    continue
                if node.results and node.results[0] in constants:
                    pending += set(node.results) - seen
                    seen.update(node.results)
                else:
                    readers.add(_lineage(node))
        found[name] = readers
    return found


def _lineage(node: Node) -> Hashable:
    """Equal for a node and for all that are put in its place."""
    return node.place if node.origin is None else id(node.origin)


def _identity(node: Node) -> _Identity:
    """Equal for a node and for one in its place that has the same gradient rule."""
    kind = "Relu" if is_relu(node) else node.operator.kind
    return (_lineage(node), kind == "Mod" and node.attribute("fmod")), "Gather" if kind == "ATen" else kind


def _fragile(program: Program, sources: Mapping[str, Value]) -> Iterator[tuple[Node, _Identity, str, int]]:
    """The nodes whose replacement changes gradients: each with what it is, and a bit for each source in front of it."""
    reached = defaultdict(int, {value: 1 << bit for bit, value in enumerate(sources.values())})
    by_sizes = defaultdict[frozenset[int | None], int](int)
    for value in sources.values():
        by_sizes[frozenset(program.shape(value) or ())] |= reached[value]
    everything, outer = (1 << len(sources)) - 1, set(program.main.body.nodes())
    for node in program.walk():
        kind, mask = node.operator.kind, 0
        for value in node.values_read():
            mask |= reached[value]
        if mask and kind not in _OPAQUE and not is_stop(node):
            reached.update(dict.fromkeys(node.results, mask))
        if what := _why_fragile(node):
            yield node, _identity(node), what, mask if node in outer and what != _IN_TRAINING else everything
        elif origins.dropped_bias(node):
            yield node, _identity(node), "a layer whose bias the exporter has dropped", reached[node.operands[1]]
        elif kind in LOSSES and len(node.inputs) > 2:
            yield node, _identity(node), "a loss with class weights", reached[node.operands[2]]
        elif is_look_up(node) and (twins := by_sizes[frozenset(program.shape(node.operands[0]) or ())]).bit_count() > 1:
            yield node, _identity(node), "the look-up in a table that may be tied", twins


def _why_fragile(node: Node) -> str | None:
    kind = node.operator.kind
    if kind in _KINKED or "Quantize" in kind or kind == "BitCast" or logarithms_of(node):
        return kind
    if kind == "BatchNormalization" and (node.attribute("training_mode") or len(node.outputs) > 1):
        return _IN_TRAINING
    if kind == "Identity":
        return "a gradient stop" if is_stop(node) else "the name of a weight" if sharing.is_alias(node) else None
    return "an embedding with a padding row or scaling" if has_options(node) else None
