"""Computing a model's last product, its loss and their gradients a block of rows at a time, in one Loop.

The logits are a language model's largest tensor, and this way they never exist whole.
"""

import math
from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import Diagnostic, ModelError, Refusal, UsageError
from prism_passes.rewrite.recurrence import recur
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, full, op, outputs_of, vector
from prism_passes.rules.gradients.loss import scattered_errors
from prism_passes.rules.idioms.axes import as_rows
from prism_passes.rules.labels import Labels
from prism_passes.rules.loss import CROSS_ENTROPY, LOSSES, reduced
from prism_passes.training.emission import Emitter
from prism_passes.training.logits import Logits, logits_of
from prism_passes.training.softmax_error import softmax_errors
from prism_passes.transforms.canonicalize import erase_with_dead_producers
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.propagation import propagate
from prism_passes.transforms.recompose import recompose


def block_logits(program: Program, rows: int, fewest_classes: int = 0) -> list[Diagnostic]:
    """For each whole cross-entropy in the main graph. Returns why some have to stay as they are."""
    reasons = []
    for loss in [node for node in program.main.body.nodes() if node.is_a(CROSS_ENTROPY)]:
        if (declared := program.tensor_type(loss.operands[0])) and (declared.size(1) or math.inf) < fewest_classes:
            continue
        propagate(program)
        try:
            logits = logits_of(loss, softmax_errors(program))
            scores = program.tensor_type(loss.operands[0])
            if logits.classes >= fewest_classes and scores and (scores.size(0) or math.inf) > rows:
                _Rewrite(logits, rows).apply()
        except Refusal as refusal:
            reasons.append(loss.diagnostic(f"is not computed in blocks: {refusal}", "warning"))
    return reasons


def block_logits_on_request(program: Program, rows: int) -> None:
    """Also of a decomposed loss. Each loss that stays gets a warning."""
    if isinstance(rows, bool) or not isinstance(rows, int) or not 0 < rows < 2**31:
        raise UsageError(f"a block of logits must have 1 row or more, not {rows!r}")
    inline_functions(program)
    recompose(program, LOSSES)
    if not any(node.is_a(CROSS_ENTROPY) for node in program.main.body.nodes()):
        raise ModelError.about(program.file, "it has no cross-entropy to compute in blocks; leave out --block-logits")
    program.warnings += block_logits(program, rows)


class _Rewrite:
    def __init__(self, logits: Logits, rows: int) -> None:
        self._logits, self._most_rows, self._program = logits, rows, logits.loss.program
        self._name = f"{logits.loss.name or CROSS_ENTROPY}/blocks"

    def apply(self) -> None:
        logits, program = self._logits, self._program
        order = {node: index for index, node in enumerate(program.main.body.nodes())}
        for node in sorted(logits.shapes, key=order.__getitem__):
            self._replace_shape(node)
        values = self._outer_values()
        _move_in_front(values, logits.loss, {logits.loss, *(program.producer(x) for x in logits.views), logits.product})
        loss, *results = self._emitter(logits.loss).apply(
            lambda *tensors: self._formula(dict(zip(values, tensors, strict=True))), values, self._name
        )
        for index, node in enumerate(logits.by_row):
            shaped = [results[index], self._thin(node.operands[0], node)]
            (results[index],) = self._emitter(node).apply(_with_rows_like, shaped, self._name)
        for node, result in zip([logits.loss, *logits.by_row, *logits.summed], [loss, *results], strict=True):
            program.replace(node.results[0], result)
        for node in (*logits.by_row, *logits.summed, logits.loss):
            erase_with_dead_producers(node)

    def _emitter(self, node: Node) -> Emitter:
        return Emitter(self._program, node, target=None)

    def _thin(self, wide: Value, reader: Node) -> Value:
        """A value with the same rows, and one column."""
        source, node, emitter = self._logits.views.get(wide), self._program.producer(wide), self._emitter(reader)
        assert node is not None
        if source is None:
            return emitter.apply(lambda hidden: hidden.slice(-1, 0, 1), node.operands[:1], self._name)[0]
        if not node.is_a("Reshape"):
            return self._thin(source, reader)
        tensor = self._program.tensor_type(wide)
        assert tensor is not None and tensor.shape is not None
        sizes = [-1 if size is None else size for size in tensor.shape[:-1]]

        def reshaped(thin: Tensor, shape: Tensor) -> Tensor:
            narrow = concat([shape.slice(0, 0, -1), vector([1])], 0)
            return op.Reshape(thin, narrow, allowzero=node.attribute("allowzero") or None).sized([*sizes, 1])

        return emitter.apply(reshaped, [self._thin(source, reader), node.operands[1]], self._name)[0]

    def _replace_shape(self, node: Node) -> None:
        def sizes(thin: Tensor) -> Tensor:
            return vector([*thin.shape[:-1], self._logits.classes][node.attribute("start") : node.attribute("end")])

        (shape,) = self._emitter(node).apply(sizes, [self._thin(node.operands[0], node)], self._name)
        node.replace_with([shape])

    def _outer_values(self) -> list[Value]:
        logits, error = self._logits, self._logits.error
        values = [*logits.product.inputs[:2], logits.bias, *logits.loss.inputs[1:]]
        values += [error.index, error.scale, error.ignored] if error else []
        values += [x for node in (*logits.by_row, *logits.summed) if not node.is_a("ReduceSum") for x in node.inputs]
        return [value for value in dict.fromkeys(values) if value is not None and value not in logits.views]

    def _formula(self, outer: dict[Value | None, Tensor]) -> list[Tensor]:
        logits, error = self._logits, self._logits.error
        hidden, dtype = as_rows(outer[logits.product.operands[0]]), outer[logits.product.operands[0]].dtype
        labels, weights = (outer.get(value) for value in [*logits.loss.inputs, None][1:3])
        assert labels is not None
        wide, total = types.widened(dtype), hidden.size(0)
        weights, ignore_index = None if weights is None else weights.cast(wide), logits.loss.attribute("ignore_index")
        labels = op.Reshape(labels, vector([total])).sized([total])  # fails unless there is one for each row
        # The blocks are of one size. The last repeats its last row, with a scale of 0.
        count = (total + (self._most_rows - 1)) // self._most_rows
        size = (total + count - 1) // op.Where(count > 0, count, 1) * (count > 0).cast(types.INT64)

        def turn(index: Size, sums: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            positions = (arange(size) + index * size).sized([size])
            rows = op.Where(positions < total, positions, total - 1)
            scores = _times(op.Gather(hidden, rows), logits.product, outer).cast(wide)
            scores = scores if logits.bias is None else scores + outer[logits.bias].cast(wide)
            options = {"reduction": "none", "ignore_index": ignore_index}
            losses, log_prob = outputs_of(CROSS_ENTROPY, 2, scores, op.Gather(labels, rows), weights, **options)
            if error is None:
                return [], [losses]
            scale = op.Where((positions < total).unsqueeze(1), op.Gather(outer[error.scale], rows), 0)
            gradient = scattered_errors(log_prob, op.Gather(outer[error.index], rows)) * scale
            if error.ignored is not None:
                gradient = op.Where(op.Gather(outer[error.ignored], rows), 0, gradient)
            terms = [self._over_rows(node, gradient, rows, outer) for node in logits.summed]
            by_row = [_times(gradient, node, outer) for node in logits.by_row]
            return [so_far + term.cast(wide) for so_far, term in zip(sums, terms, strict=True)], [losses, *by_row]

        zeros = [full(self._sizes_of_sum(node, outer), 0, wide) for node in logits.summed]
        columns = [[], *([outer[x.operands[1]].shape[0 if x.attribute("transB") else 1]] for x in logits.by_row)]
        sums, stacks = recur(count, zeros, turn, [[size, *each] for each in columns])
        losses, *by_row = (
            x.reshape([count * size, *each]).slice(0, 0, total) for x, each in zip(stacks, columns, strict=True)
        )
        weight = Labels(labels, full([0, logits.classes], 0, wide), ignore_index).weights_by_gather(weights)
        results = [reduced(losses, weight, logits.loss.attribute("reduction")), *by_row, *sums]
        result_types = [self._program.tensor_type(x.results[0]) for x in (logits.loss, *logits.by_row, *logits.summed)]
        return [x.cast(tensor.dtype if tensor else dtype) for x, tensor in zip(results, result_types, strict=True)]

    def _over_rows(self, node: Node, gradient: Tensor, rows: Tensor, outer: dict[Value | None, Tensor]) -> Tensor:
        if node.is_a("ReduceSum"):
            return gradient.sum(0, keepdims=False)
        factors = [op.Gather(outer[x], rows).cast(gradient.dtype) if x in outer else gradient for x in node.inputs]
        return op.Gemm(*factors, transA=1)

    def _sizes_of_sum(self, node: Node, outer: dict[Value | None, Tensor]) -> list[Size]:
        factors = node.inputs[: 1 if node.is_a("ReduceSum") else 2]
        return [outer[x].shape[1] if x in outer else self._logits.classes for x in factors]


def _times(rows: Tensor, product: Node, outer: dict[Value | None, Tensor]) -> Tensor:
    matrix = outer[product.operands[1]]
    return op.Gemm(rows.cast(matrix.dtype), matrix, transB=product.attribute("transB") or 0)


def _with_rows_like(matrix: Tensor, thin: Tensor) -> Tensor:
    return matrix.reshape([*thin.shape[:-1], matrix.shape[1]])


def _move_in_front(values: Sequence[Value], place: Node, barred: set[Node | None]) -> None:
    """Move what computes these values. The gradient's scale comes after the loss, but does not need it."""
    program, pending, late = place.program, list(values), set[Node]()
    nodes = program.main.body.nodes()
    later = set(nodes[nodes.index(place) :])
    while pending:
        if (node := program.producer(pending.pop())) is not None and node in barred:
            raise Refusal("its gradient depends on its result")
        if node in later and node not in late:
            late.add(node)
            pending += node.values_read()
    for node in filter(late.__contains__, nodes):
        node.move_before(place)
