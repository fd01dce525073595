"""What became of each node of the original, and which values the two models are sure to compute alike."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from onnx import NodeProto

from onnx_prism.io.importer import in_order, read_by
from onnx_prism.io.model import Model, nodes_in, subgraphs
from onnx_prism.verification.oracles.interpreter import operator_of
from prism_passes.dialect.annotations import Provenance


class Dataflow:
    """The main graph of a model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.nodes = in_order(model.proto.graph.node)
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.constants = {tensor.name: tensor for tensor in model.proto.graph.initializer}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}

    def behind(self, names: Iterable[str], stops: Callable[[str], bool] = lambda _: False) -> list[str]:
        """These computed values and those that they come from, in order, without passing one that `stops`."""
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) in self.producers and name not in found and not stops(name):
                found.add(name)
                pending += read_by(self.producers[name])
        return [name for name in self.producers if name in found]

    def inside(self, node: NodeProto) -> Iterator[NodeProto]:
        """The nodes of its subgraphs, or of the function that it calls, at any depth."""
        function = self._functions.get((node.domain, node.op_type, node.overload))
        for body in [function] if function else subgraphs(node):
            for inner in body.node:
                yield inner
                yield from self.inside(inner)


class Counterparts:
    def __init__(self, before: Model, after: Model, *, trusts_value_names: bool) -> None:
        self.before, self.after = Dataflow(before), Dataflow(after)
        trusted = self.before.producers if trusts_value_names else [info.name for info in before.proto.graph.output]
        self.names = self._by_node_name() | {name: name for name in trusted if name in self.after.producers}
        """The rewritten model's name for each value that both compute."""
        self._shared = set(self.names.values())
        self._old_doc_strings = {node.doc_string for node in nodes_in(before.proto)}

    def _by_node_name(self) -> dict[str, str]:
        """The dialect's text keeps only the names of nodes. What replaces NODE ends in one named NODE/Operator."""
        counts = Counter(node.name for node in self.before.nodes)
        last = {
            node.name if node.name in counts else node.name.rpartition("/")[0]: node
            for node in self.after.nodes
            if node.name
        }
        return {
            node.output[0]: last[node.name].output[0]
            for node in self.before.nodes
            if node.name and counts[node.name] == 1 and node.name in last
            if len(node.output) == len(last[node.name].output) == 1
        }

    def replacement(self, value: str) -> list[NodeProto]:
        """The nodes that compute a shared value from the shared values before it."""
        own = self.after.producers[self.names[value]].output
        behind = self.after.behind(own, lambda name: name in self._shared and name not in own)
        return list({id(node): node for node in map(self.after.producers.__getitem__, behind)}.values())

    def rules(self, value: str) -> list[str]:
        """Those that rewrote the node of the original that computes this value, if its counterpart records them."""
        if value not in self.names or any(self.before.inside(self.before.producers[value])):
            return []
        return [rule for each in self._rewrites([self.after.producers[self.names[value]]]) for rule in each.rules]

    def inner_rewrites(self, value: str) -> list[Provenance]:
        """Those in the subgraphs of that node, or in the function that it calls, which may have been inlined."""
        if not any(self.before.inside(self.before.producers[value])):
            return []
        return self._rewrites(each for node in self.replacement(value) for each in (node, *self.after.inside(node)))

    def _rewrites(self, nodes: Iterable[NodeProto]) -> list[Provenance]:
        doc_strings = dict.fromkeys(node.doc_string for node in nodes if node.doc_string not in self._old_doc_strings)
        return list(filter(None, map(Provenance.read, doc_strings)))

    def is_rewritten(self, value: str) -> bool:
        old, new = self.before.producers[value], self.after.producers[self.names[value]]
        return (
            _operation(old) != _operation(new)
            or [self.names.get(name, name) for name in old.input] != list(new.input)
            or list(self.before.inside(old)) != list(self.after.inside(new))
        )


def _operation(node: NodeProto) -> object:
    return node.domain, node.op_type, {attribute.name: attribute for attribute in node.attribute}


def computed_alike(before: Model, after: Model) -> set[str]:
    """The values of the original that the other model computes too, by the same nodes from the same numbers."""
    theirs = set(_fingerprints(after).values())
    return {name for name, fingerprint in _fingerprints(before).items() if fingerprint in theirs}


def kept_nodes(before: Model, after: Model) -> set[str]:
    """The results of the original's nodes that the other model has too, whatever it feeds them."""
    theirs = {(*node.output, _call(node, after)) for node in after.proto.graph.node}
    kept = [node for node in before.proto.graph.node if (*node.output, _call(node, before)) in theirs]
    return {name for node in kept for name in node.output if name}


def _call(node: NodeProto, model: Model) -> tuple[object, ...]:
    operator = operator_of(node, model)
    version = operator.schema.since_version if operator.schema else 0
    return str(operator), version, *sorted(each.SerializeToString() for each in node.attribute)


def _fingerprints(model: Model) -> dict[str, bytes]:
    def digest(*parts: Any) -> bytes:
        return hashlib.sha256(repr(parts).encode()).digest()

    graph, found = model.proto.graph, {}
    for tensor in graph.initializer:
        array = model.array(tensor)
        contents = (
            array.tolist() if array.dtype == object else hashlib.sha256(np.ravel(array).view(np.uint8).data).digest()
        )
        found[tensor.name] = digest(tensor.data_type, array.shape, contents)
    for node in in_order(graph.node):
        call = digest(_call(node, model), [found.get(name, name) for name in read_by(node)])
        found |= {name: digest(call, index) for index, name in enumerate(node.output) if name}
    return found
