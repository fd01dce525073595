"""Finding the nodes on which a toolchain fails, by running parts of the model there. Its messages are not needed."""

import bisect
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from onnx_prism.io.importer import in_order, read_by
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.toolchains.judging import Judge, Judgement, Verdict
from onnx_prism.verification.blame import title_of, values_of
from onnx_prism.verification.oracles.evaluators import Feeds, Outputs, Runtimes
from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.program import Node
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call

# By the whole model's verdict. A part may be refused only for where it was cut, which says nothing of a wrong result.
_SAME_FAILURE = {
    Verdict.REFUSED: (Verdict.REFUSED, Verdict.WRONG),
    Verdict.WRONG: (Verdict.WRONG,),
    Verdict.FALLBACK: (Verdict.FALLBACK,),
}
_MOST_NODES_DROPPED_ONE_BY_ONE = 24


@dataclass(frozen=True)
class Piece:
    """Some nodes as a model. What the others compute becomes its inputs, or its constants."""

    model: Model
    feeds: Feeds
    expected: Outputs


@dataclass(frozen=True)
class Fault:
    nodes: Sequence[NodeProto]
    """The fewest that show it."""
    piece: Piece
    judgement: Judgement

    def __str__(self) -> str:
        *others, last = map(title_of, self.nodes)
        context = f", after {', '.join(others[-3:])}" if others else ""
        evidence = f": {self.judgement.evidence}" if self.judgement.evidence else ""
        return f"{last} {self.judgement.verdict.phrase}{context}{evidence}"


class Dissection:
    """A model without local functions, with the right value of each tensor for some inputs. Nodes go by position."""

    def __init__(self, model: Model, feeds: Feeds, judge: Judge) -> None:
        self._model, self._judge, graph = model, judge, model.proto.graph
        self.nodes = in_order(graph.node)
        self._producers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._last_reader = {name: index for index, node in enumerate(self.nodes) for name in read_by(node)}
        self._last_reader |= {info.name: len(self.nodes) for info in graph.output}
        self._values = {**feeds, **values_of(model, list(self._producers), feeds, _on_oracle)}
        self._weights = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in feeds}
        self._variable = set(feeds)
        for node in self.nodes:
            if not self._variable.isdisjoint(read_by(node)):
                self._variable.update(filter(None, node.output))
        analyze(program := Source(model.file, model).program())
        self._program, self._in_ir = program, {name: value for value, name in program.names.items()}
        self._judged: dict[tuple[int, ...], Judgement] = {}

    def node_in_ir(self, node: NodeProto) -> Node | None:
        value = self._in_ir.get(next(filter(None, node.output), ""))
        return None if value is None else self._program.producer(value)

    def call(self, node: NodeProto) -> Call | None:
        try:
            return Call.of_node(found) if (found := self.node_in_ir(node)) else None
        except Refusal:
            return None

    def faults(self, verdict: Verdict) -> Iterator[Fault]:
        """In order. Each is then cut out with the calls like it, so that it hides no other."""
        self.sound = [index for index, node in enumerate(self.nodes) if not self._variable.isdisjoint(node.output)]
        """The nodes that are not known to be at fault."""
        fails, start = functools.partial(self._fails, _SAME_FAILURE[verdict]), 0
        while (sound := self.sound) and fails(self._with_constants(sound)):
            ends = range(start + 1, len(sound))
            start += bisect.bisect_left(ends, True, key=lambda end: fails(self._with_constants(sound[:end])))
            members = self._shrunk(sound[: start + 1], fails)
            blamed = [index for index in members if self.nodes[index].op_type != "Constant"]
            yield Fault([self.nodes[index] for index in blamed], self._piece(members), self._judged[tuple(members)])
            call = self.call(self.nodes[sound[start]])
            later = sound[start + 1 :]
            self.sound = sound[:start] + [index for index in later if not call or self.call(self.nodes[index]) != call]

    def _shrunk(self, prefix: Sequence[int], fails: Callable[[Sequence[int]], bool]) -> list[int]:
        """The prefix fails, and does not without its last node."""
        members = prefix[-1:]
        if not fails(self._with_constants(members)):
            cone = self._behind(prefix[-1], set(prefix))
            pool = cone if fails(self._with_constants(cone)) else prefix
            lengths = range(2, len(pool))
            members = pool[
                -2 - bisect.bisect_left(lengths, True, key=lambda n: fails(self._with_constants(pool[-n:]))) :
            ]
        kept = self._with_constants(members)
        droppable = [index for index in kept[:-1] if self.nodes[index].op_type != "Constant"]
        size = 1 + len(droppable) // _MOST_NODES_DROPPED_ONE_BY_ONE
        while size:
            for first in range(0, len(droppable), size):
                if fails(fewer := self._whole(sorted(set(kept) - set(droppable[first : first + size])))):
                    kept = fewer
            droppable, size = [index for index in droppable if index in kept], size // 2
        return kept

    def _fails(self, verdicts: Collection[Verdict], members: Sequence[int]) -> bool:
        if (key := tuple(members)) not in self._judged:
            piece = self._piece(members)
            is_empty = not piece.expected
            self._judged[key] = (
                Judgement(Verdict.RIGHT) if is_empty else self._judge(piece.model, piece.feeds, piece.expected)
            )
        return self._judged[key].verdict in verdicts

    def _behind(self, last: int, among: Collection[int]) -> list[int]:
        return self._closed([last], lambda name: self._producers[name] in among)

    def _with_constants(self, members: Sequence[int]) -> list[int]:
        """Toolchains look at what a constant is made by, as at the DequantizeLinear of a weight."""
        return self._closed(members, lambda name: name not in self._variable or not self._is_tensor(name))

    def _whole(self, members: Sequence[int]) -> list[int]:
        """Without the constants that nothing reads."""
        ends = [index for index in members if not self._variable.isdisjoint(self.nodes[index].output)]
        return self._closed(ends, lambda name: self._producers[name] in members or not self._is_tensor(name))

    def _closed(self, members: Sequence[int], follows: Callable[[str], bool]) -> list[int]:
        found, pending = set(members), list(members)
        while pending:
            for name in read_by(self.nodes[pending.pop()]):
                if name in self._producers and self._producers[name] not in found and follows(name):
                    found.add(self._producers[name])
                    pending.append(self._producers[name])
        return sorted(found)

    def _is_tensor(self, name: str) -> bool:
        return isinstance(self._values[name], np.ndarray)

    def _piece(self, members: Sequence[int]) -> Piece:
        nodes, source = [self.nodes[index] for index in members], self._model.proto
        made = dict.fromkeys(name for node in nodes for name in node.output if name)
        read = dict.fromkeys(name for node in nodes for name in read_by(node) if name)
        given = [name for name in read if name not in made and (name in self._values or name in self._weights)]
        feeds = {name: self._values[name] for name in given if name in self._variable}
        weights = [
            self._weights[name] if name in self._weights else numpy_helper.from_array(self._values[name], name)
            for name in given
            if name not in feeds
        ]
        used = [name for name in made if name in self._last_reader and name in self._variable and self._is_tensor(name)]
        expected = {
            name: self._values[name] for name in used if name not in read or self._last_reader[name] > members[-1]
        }
        graph = helper.make_graph(nodes, "piece", [*map(self._info, feeds)], [*map(self._info, expected)], weights)
        domains = {"", "ai.onnx", *(node.domain for node in nodes)}
        imports = [entry for entry in source.opset_import if entry.domain in domains]
        proto = helper.make_model(graph, opset_imports=imports, ir_version=max(source.ir_version, 4))
        return Piece(Model(proto, self._model.file, self._model.folder), feeds, expected)

    def _info(self, name: str) -> ValueInfoProto:
        """A size that is dynamic in the model stays so, since that may be the cause."""
        inferred = self._program.tensor_type(self._in_ir[name]) if name in self._in_ir else None
        tensor = inferred if inferred and inferred.shape is not None else TensorType.of_array(self._values[name])
        return helper.make_value_info(name, tensor.to_proto())


def _on_oracle(model: Model, feeds: Feeds) -> Outputs:
    return Runtimes(model).run(feeds, tries_all=True)[1]
