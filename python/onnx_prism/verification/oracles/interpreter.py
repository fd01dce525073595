"""Running a model node by node. Control flow is done here, so that each node inside it gets a sound oracle too."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, helper

from onnx_prism.io.importer import in_order, read_by
from onnx_prism.io.model import Model
from onnx_prism.verification.oracles.single_node import Compute, SingleNode, Values
from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import Operator, canonical_domain
from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal

_Scope: TypeAlias = Mapping[str, Any]
_FIRST_SCAN_WITHOUT_BATCHES = 9


def operator_of(node: NodeProto, model: Model) -> Operator:
    domain = canonical_domain(node.domain)
    versions = [entry.version for entry in model.proto.opset_import if canonical_domain(entry.domain) == domain]
    return operators.operator(node.op_type, domain, max(versions, default=1))


class Interpreter:
    """For a model without local functions. A weight is read when a node needs it, and a value dropped after that."""

    def __init__(self, model: Model, compute: Compute) -> None:
        self._model, self._compute = model, compute

    def run(self, feeds: Mapping[str, Any]) -> Values:
        return self._graph(self._model.proto.graph, feeds, {})

    def _graph(self, graph: GraphProto, inputs: _Scope, outer: _Scope) -> Values:
        weights = {tensor.name: tensor for tensor in graph.initializer}
        values = {sparse.values.name: self._dense(sparse) for sparse in graph.sparse_initializer} | dict(inputs)

        def value(name: str) -> Any:
            if name in values or not name:
                return values.get(name)
            if name not in weights and name not in outer:
                raise Refusal(f"nothing gives '{name}'")
            return self._model.array(weights[name]) if name in weights else outer[name]

        nodes, kept = in_order(graph.node), {info.name for info in graph.output}
        last_reader = {name: node for node in nodes for name in read_by(node)}
        for node in nodes:
            scope = {name: value(name) for name in read_by(node)}
            results = self._node(node, [scope[name] for name in node.input], scope)
            values |= {name: result for name, result in zip(node.output, results, strict=True) if name}
            for name in scope.keys() - kept:
                if last_reader[name] is node:
                    values.pop(name, None)
        return [value(info.name) for info in graph.output]

    def _node(self, node: NodeProto, operands: Values, scope: _Scope) -> Values:
        operator = operator_of(node, self._model)
        given = {each.name: each for each in node.attribute}

        def call(name: str, arguments: Values) -> Values:
            graph = given[name].g
            named = dict(zip((info.name for info in graph.input), arguments, strict=False))
            return self._graph(graph, named, scope)

        match str(operator):
            case "Constant" if "value" in given:
                return [self._model.array(given["value"].t)]
            case "Constant" if "sparse_value" in given:
                return [self._dense(given["sparse_value"].sparse_tensor)]
            case "Constant":
                return [attributes.constant_value(*given.values())]
            case "Identity" | "OptionalGetElement" | "Optional":
                return [*operands, None][:1]
            case "OptionalHasElement":
                return [np.array(any(x is not None for x in operands))]
            case "If":
                return call("then_branch" if operands[0].item() else "else_branch", [])
            case "Loop":
                return _loop(lambda arguments: call("body", arguments), given["body"].g, operands)
            case "Scan" if operator.opset >= _FIRST_SCAN_WITHOUT_BATCHES:
                settings = {name: helper.get_attribute_value(each) for name, each in given.items()}
                return _scan(lambda arguments: call("body", arguments), settings, operands)
            case "SequenceMap":
                columns = [x if isinstance(x, list) else [x] * len(operands[0]) for x in operands]
                rows = [call("body", row) for row in zip(*columns, strict=True)]
                return [[row[index] for row in rows] for index in range(len(node.output))]
        return self._compute(SingleNode(operator, node, operands))

    def _dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = self._model.array(sparse.values), self._model.array(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense


def _loop(body: Callable[[Values], Values], graph: GraphProto, operands: Values) -> Values:
    count, condition, *carried = operands
    rows = []
    condition = np.array(True) if condition is None else condition
    for turn in itertools.count() if count is None else range(count.item()):
        if not condition.item():
            break
        condition, *results = body([np.array(turn, np.int64), condition, *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    return [*carried, *_stacked(rows, graph.output[1 + len(carried) :])]


def _scan(body: Callable[[Values], Values], settings: Mapping[str, Any], operands: Values) -> Values:
    def along(side: str, count: int) -> list[tuple[int, int]]:
        axes, reversals = (settings.get(f"scan_{side}_{what}") or [0] * count for what in ("axes", "directions"))
        return [(axis, -1 if is_reversed else 1) for axis, is_reversed in zip(axes, reversals, strict=True)]

    states, scanned = operands[: -settings["num_scan_inputs"]], operands[-settings["num_scan_inputs"] :]
    columns = [np.moveaxis(x, a, 0)[::step] for x, (a, step) in zip(scanned, along("input", len(scanned)), strict=True)]
    rows = []
    for elements in zip(*columns, strict=True):
        results = body([*states, *map(np.asarray, elements)])
        states, row = results[: len(states)], results[len(states) :]
        rows.append(row)
    stacks = _stacked(rows, settings["body"].output[len(states) :])
    pairs = zip(stacks, along("output", len(stacks)), strict=True)
    return [*states, *(np.moveaxis(stack[::step], 0, axis) for stack, (axis, step) in pairs)]


def _stacked(rows: Sequence[Values], declared: Sequence[Any]) -> list[Array]:
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    elements = [types.tensor_type_of(info.type) for info in declared]
    if None in elements:
        raise Refusal("a loop of no turns does not declare what it would return")
    return [np.empty((0, *(size or 0 for size in each.shape or ())), each.dtype) for each in elements if each]
