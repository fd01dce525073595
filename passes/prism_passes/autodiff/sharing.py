"""Which initializers are one parameter. Exporters split a tied weight, and merge weights that start out equal."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from prism_passes.analysis.propagation import analyze
from prism_passes.autodiff import origins
from prism_passes.autodiff.embeddings import is_look_up
from prism_passes.autodiff.origins import Loaders, Read, final_reads, is_made_up, layer_of, reads, traced_parameters
from prism_passes.autodiff.parameters import float_type, initializers
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import Array
from prism_passes.transforms.local_functions import InlineFunctions

_Layers = Callable[[Value], set[str]]

_SAMPLED_LINES = 48


@dataclass(frozen=True)
class Tie:
    copy: str
    original: str
    is_transposed: bool


@dataclass
class Untangled:
    has_new_weights: bool = False
    ties: list[Tie] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)
    """The weights of which the export does not show whether they are tied, each with a description."""


def untangle(program: Program) -> Untangled:
    """Give each parameter an initializer of its own, and find those that are tied."""
    InlineFunctions().run(program)
    analyze(program)
    loaders = program.loaders
    before, layers, doubts = initializers(program).keys(), _layer_finder(program), dict[str, str]()
    _separate(program, layers, doubts)
    origins.restore(program, loaders)
    return Untangled(initializers(program).keys() != before, _ties(program, loaders, layers, doubts), doubts)


def _separate(program: Program, layers: _Layers, doubts: dict[str, str]) -> None:
    taken, names, folded = set(program.names.values()), origins.parameter_names(program), origins.folded(program)
    for node in list(_other_parameters(program, layers, doubts)):
        node.replace_with([_copy(program, node.operands[0])])
    for name, (value, owners) in merged(program).items():
        wishes = {owner: names.get(owner) or _parameter_name(owner, its[0][0]) for owner, its in owners.items()}
        own = folded[name].parameters if name in folded else {name}
        keeper = min(owners, key=lambda owner: (wishes[owner] not in own, not owner.startswith("p_")))
        for owner in filter(keeper.__ne__, owners):
            copy = _copy(program, value)
            program.names[copy] = origins.unused_name(wishes[owner], taken)
            for node, index in owners[owner]:
                node.set_operand(index, copy)


def merged(program: Program) -> dict[str, tuple[Value, dict[str, list[Read]]]]:
    """The initializers that stand for several of the module's tensors, with the reads of each."""
    groups = defaultdict[Value, dict[str, list[Read]]](dict)
    for (node, index), owner in traced_parameters(program).items():
        groups[node.operands[index]].setdefault(owner, []).append((node, index))
    return {program.names[value]: (value, owners) for value, owners in groups.items() if len(owners) > 1}


def is_alias(node: Node) -> bool:
    """PyTorch's older exporter keeps the name of each merged weight on an Identity."""
    if not node.is_a("Identity") or not re.fullmatch(r"Identity_\d+", node.name):
        return False
    program, source = node.program, node.program.producer(node.operands[0])
    is_inner = node.results[0] in program.names and node.results[0] not in program.main.body.results
    return bool(source and source.is_initializer and float_type(program, node.operands[0])) and is_inner


def _other_parameters(program: Program, layers: _Layers, doubts: dict[str, str]) -> Iterator[Node]:
    """Among the aliases. A transposed or reshaped weight has lost its name, and has one for each use, even if tied."""
    aliases = list(filter(is_alias, program.main.body.nodes()))
    copied = Counter(layer for alias in aliases for layer in layers(alias.results[0]))
    for alias in aliases:
        (source,), (copy,) = alias.operands, alias.results
        first, second = layers(source), layers(copy)
        if not is_made_up(program.names[copy]):
            yield alias
        elif second and not first & second:
            is_cloned = any(copied[layer] > 1 for layer in second)  # its bias is a copy too
            if is_cloned or ((array := program.constant(source)) is not None and not _varies(array)):
                yield alias
            elif first and is_made_up(program.names[source]):
                doubts[program.names[source]] = f"the merged weights of the layers '{min(first)}' and '{min(second)}'"


def _layer_finder(program: Program) -> _Layers:
    """The layers that use a value, without the number that the exporter adds for each further call of one."""
    called = set(map(layer_of, program.main.body.nodes()))

    def layers(value: Value) -> set[str]:
        nodes = [node for node, _ in final_reads(program, value, ("Cast", "Transpose")) if not node.is_a("Identity")]
        found = filter(None, map(layer_of, nodes))
        return {first if (first := re.sub(r"_\d+(?=\.|$)", "", layer)) in called else layer for layer in found}

    return layers


def _parameter_name(owner: str, reader: Node) -> str:
    layer = layer_of(reader) or ""
    own = owner[2:].removeprefix(layer.replace(".", "_").lower() + "_")
    return f"{layer}.{own}" if own != owner[2:] else own or f"{reader.name}/constant"


def _copy(program: Program, value: Value) -> Value:
    source = program.producer(value)
    assert source is not None
    copy = Builder(source).copy(source, {}).results[0]
    del program.names[copy]
    return copy


def _ties(program: Program, loaders: Loaders, layers: _Layers, doubts: dict[str, str]) -> list[Tie]:
    """Equal weights are tied if they are an embedding and its head, or if the export shows them to be one parameter."""
    values, traced, found = initializers(program), traced_parameters(program), dict[str, Tie]()
    names, folded = origins.parameter_names(program), origins.folded(program)

    def owners(name: str) -> Collection[str]:
        quoted = {names.get(traced[read], traced[read]) for read in reads(program, values[name]) if read in traced}
        return quoted or (folded[name].parameters if name in folded else ())

    def is_table(name: str) -> bool:
        return any(index == 0 and is_look_up(node) for node, index in final_reads(program, values[name]))

    for first, second, is_transposed in _similar_pairs(program, loaders):
        original, copy = sorted(
            (first, second), key=lambda name: (not is_table(name), is_made_up(name) or name in folded)
        )
        if owners(original) and owners(copy):
            is_tied = owners(original) == owners(copy)
        elif not (is_tied := is_table(original) != is_table(copy)) and is_transposed and is_made_up(copy):
            # A layer's weight may be used by what holds the layer. Two layers side by side may be clones.
            pairs = itertools.product(layers(values[first]) or {""}, layers(values[second]) or {""})
            is_tied = any(not a or f"{b}.".startswith(f"{a}.") for a, b in map(sorted, pairs))
            doubts |= {} if is_tied else dict.fromkeys((first, second), f"'{original}' and its transpose '{copy}'")
        if is_tied and found.keys().isdisjoint((copy, original)):
            stored = loaders[copy]()
            if np.array_equal(loaders[original](), stored.T if is_transposed else stored):
                found[copy] = Tie(copy, original, is_transposed)
    return [each for each in found.values() if each.original not in found]


def tie(program: Program, found: Collection[Tie]) -> None:
    """Compute each copy from its original. It keeps its name."""
    values = initializers(program)
    for each in found:
        original, copy = values[each.original], values[each.copy]
        source, stored = program.producer(original), program.producer(copy)
        place = next(node for node in program.main.body.nodes(structural=True) if node is not source)
        if source:
            source.move_before(place)
        operator = program.operator("Transpose" if each.is_transposed else "Identity")
        order = [helper.make_attribute("perm", [1, 0])] if each.is_transposed else []
        node = Builder(place).add(operator, [original], [program.spelling(copy)], order)
        node.origin = None
        if stored:
            stored.replace_with(node.results)
        else:  # an input with a default
            program.replace(copy, node.results[0])
            del program.names[node.results[0]]
            program.names[copy] = each.copy


def _similar_pairs(program: Program, loaders: Loaders) -> Iterator[tuple[str, str, bool]]:
    """Matrices with equal samples, and whether one is transposed. To be all one number is no likeness."""
    by_sizes, by_samples = defaultdict[object, list[str]](list), defaultdict[object, dict[str, Array]](dict)
    for name, value in initializers(program).items():
        if name in loaders and (tensor := float_type(program, value)) and tensor.shape and tensor.rank == 2:
            by_sizes[tensor.dtype, frozenset(tensor.shape)].append(name)
    for sizes, names in by_sizes.items():
        for name in names if len(names) > 1 else ():
            if _varies(sample := _sample(loaders[name]())):
                by_samples[sizes, np.sort(sample, None).tobytes()][name] = sample
    for samples in by_samples.values():
        for (first, a), (second, b) in itertools.combinations(samples.items(), 2):
            if (is_equal := np.array_equal(a, b)) or np.array_equal(a, b.T):
                yield first, second, not is_equal


def _varies(array: Array) -> bool:
    return bool(array.size and (array != array.flat[0]).any())


def _sample(matrix: Array) -> Array:
    """A grid of its elements, so that a weight in a file is hardly read."""
    rows, columns = (np.linspace(0, size - 1, min(size, _SAMPLED_LINES)).astype(int) for size in matrix.shape)
    return np.asarray(matrix[np.ix_(rows, columns)])
