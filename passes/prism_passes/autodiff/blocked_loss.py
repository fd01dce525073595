"""Computing a model's last product, its loss and their gradients a block of rows at a time, in one Loop.

The logits are a language model's largest tensor, and this way they never exist whole.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prism_passes.analysis.propagation import analyze
from prism_passes.autodiff.emission import Emitter
from prism_passes.dialect import types
from prism_passes.dialect.operators import CROSS_ENTROPY, LOSSES
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import ModelError, Refusal, UsageError
from prism_passes.rewrite import Size, Tensor, arange, concat, full, op, outputs_of, vector
from prism_passes.rewrite.fusion import Occurrence
from prism_passes.rewrite.trace import recur
from prism_passes.rules.idioms import as_rows
from prism_passes.rules.loss.decompositions import Mask, reduced
from prism_passes.rules.loss.fusions import cross_entropy_gradient
from prism_passes.rules.loss.gradients import scattered_errors
from prism_passes.transforms.fuse import occurrences
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.passes import Pass, run_all
from prism_passes.transforms.recompose import Recompose


@dataclass
class Logits:
    """A loss whose scores come from a product, and all else that reads them or their gradient.

    These "wide" values are all one matrix of rows by classes, with its rows arranged in various shapes.
    """

    loss: Node
    product: Node
    """A MatMul or Gemm of the hidden rows and a matrix."""
    bias: Value | None
    classes: int
    error: Occurrence | None = None
    """The gradient of the loss by its scores."""
    views: dict[Value, Value] = field(default_factory=dict)
    """For each wide value but the product's result, one that it is shaped from."""
    shapes: list[Node] = field(default_factory=list)
    """The Shape nodes that read wide values."""
    by_row: list[Node] = field(default_factory=list)
    """Products of the gradient with a matrix."""
    summed: list[Node] = field(default_factory=list)
    """Products and sums over all rows of the gradient."""


def logits_of(loss: Node, errors: list[Occurrence]) -> Logits:
    """Refuses if the scores are needed whole."""
    program, scores = loss.program, loss.operands[0]
    shape = program.shape(scores) or ()
    if len(shape) != 2 or (classes := shape[1]) is None or loss.attribute("reduction") == "none":
        raise Refusal("it is not a mean or sum over a matrix with a static number of classes")
    chain, bias = [], None
    while (node := program.producer(scores)) and not node.is_a("Gemm", "MatMul"):
        chain.append(node)
        is_bias = [node.program.shape(operand) == (classes,) for operand in node.operands]
        if node.is_a("Add") and bias is None and is_bias.count(True) == 1:
            bias, scores = node.operands if is_bias[0] else node.operands[::-1]
        elif _is_view(node, classes):
            scores = node.operands[0]
        else:
            break
    if node is None or not _is_linear(node, classes) or (bias is not None and len(node.inputs) > 2):
        raise Refusal("its scores do not come from a product with a matrix")
    found = Logits(loss, node, node.inputs[2] if len(node.inputs) > 2 else bias, classes)
    for link, source in zip(chain, [*chain[1:], node], strict=False):
        found.views[link.results[0]] = source.results[0]
    for user in (user for link in (*chain, node) for user in program.users(link.results[0])):
        if user.is_a("Shape"):
            found.shapes.append(user)
        elif user is not loss and user not in chain:
            raise Refusal(f"its scores are {_use_by(user)}")
    scattered = (error for error in errors if not error.fused.attributes["is_one_hot"])
    found.error = next((error for error in scattered if error.inputs[0] == loss.operands[0]), None)
    if any(user.is_structural for x in loss.outputs[1:] for user in _downstream(loss, x, found.error)):
        raise Refusal("its log-probabilities are needed")
    if found.error:
        found.views[found.error.root.results[0]] = loss.operands[0]
        _sort_readers(found, found.error.root)
    return found


def _sort_readers(found: Logits, node: Node) -> None:
    (wide,) = node.results
    for user in dict.fromkeys(node.program.users(wide)):
        positions = [index for index, operand in enumerate(user.operands) if operand == wide]
        is_plain_product = user.is_a("Gemm", "MatMul") and len(user.inputs) == 2 and len(positions) == 1
        if user.is_a("Shape"):
            found.shapes.append(user)
        elif _is_view(user, found.classes):
            found.views[user.results[0]] = wide
            _sort_readers(found, user)
        elif is_plain_product and positions == [0] and _is_linear(user, None):
            found.by_row.append(user)
        elif (is_plain_product and _sums_over_rows(user)) or _is_sum_of_rows(user):
            found.summed.append(user)
        else:
            raise Refusal(f"the gradient of its scores is {_use_by(user)}")


def _use_by(user: Node) -> str:
    return "an output" if user.is_structural else f"also read by {user}"


def _downstream(loss: Node, value: Value | None, error: Occurrence | None) -> Iterator[Node]:
    """Up to the gradient."""
    pending, seen = [] if value is None else [value], set[Node]()
    while pending:
        for user in set(loss.program.users(pending.pop())) - seen:
            seen.add(user)
            yield user
            pending += [] if error and user is error.root else user.results


def _is_view(node: Node, classes: int) -> bool:
    """A cast between half and single precision counts: the blocks are computed in single precision."""
    if not node.is_a("Cast", "Reshape"):
        return False
    ends = [node.program.tensor_type(value) for value in (node.operands[0], node.results[0])]
    if not all(tensor and tensor.dtype in types.FLOATS and tensor.size(-1) == classes for tensor in ends):
        return False
    return len({types.widened(tensor.dtype) for tensor in ends if tensor}) == 1


def _is_linear(node: Node, columns: int | None) -> bool:
    if not node.is_a("Gemm", "MatMul") or len(node.program.shape(node.operands[1]) or ()) != 2:
        return False
    result = node.program.shape(node.results[0])
    if result is None or columns not in (None, result[-1]):
        return False
    if len(node.inputs) > 2 and (node.program.shape(node.operands[2]) != result[-1:] or node.attribute("beta") != 1):
        return False
    return node.is_a("MatMul") or (node.attribute("alpha"), node.attribute("transA")) == (1, 0)


def _sums_over_rows(node: Node) -> bool:
    is_of_matrices = all(len(node.program.shape(operand) or ()) == 2 for operand in node.operands[:2])
    return is_of_matrices and [node.attribute(name) for name in ("alpha", "transA", "transB")] == [1, 1, 0]


def _is_sum_of_rows(node: Node) -> bool:
    if not node.is_a("ReduceSum") or node.attribute("keepdims") or not (shape := node.program.shape(node.operands[0])):
        return False
    axes = node.attribute("axes") if len(node.inputs) == 1 else node.program.constant(node.operands[1])
    all_but_last = list(range(len(shape) - 1))
    return axes is not None and len(shape) > 1 and sorted(axis % len(shape) for axis in axes) == all_but_last


@dataclass(frozen=True)
class BlockLogits(Pass[None], name="block-logits"):
    """Compute the last product, the cross-entropy and their gradients in a Loop, a block of rows at a time."""

    rows: int = 512
    fewest_classes: int = 0
    """With 0 the blocks are asked for: a decomposed loss counts too, and each loss that stays gets a warning."""

    def __post_init__(self) -> None:
        if isinstance(self.rows, bool) or not isinstance(self.rows, int) or not 0 < self.rows < 2**31:
            raise UsageError(f"a block of logits must have 1 row or more, not {self.rows!r}")

    def apply(self, program: Program) -> None:
        if is_asked_for := not self.fewest_classes:
            run_all([InlineFunctions(), Recompose(LOSSES)], program)
        losses = [node for node in program.main.body.nodes() if node.is_a(CROSS_ENTROPY)]
        if is_asked_for and not losses:
            raise ModelError.about(
                program.file, "it has no cross-entropy to compute in blocks; leave out --block-logits"
            )
        for loss in losses:
            analysis, shape = analyze(program), program.shape(loss.operands[0]) or (None, None)
            try:
                if (shape[1] or math.inf) >= self.fewest_classes:
                    logits = logits_of(loss, occurrences(analysis, [cross_entropy_gradient]))
                    if (shape[0] or math.inf) > self.rows:
                        _Rewrite(logits, self.rows).apply()
            except Refusal as refusal:
                program.warnings += [loss.diagnostic(f"is not computed in blocks: {refusal}", "warning")] * is_asked_for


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
            node.erase_if_dead()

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
        logits = self._logits
        values = [*logits.product.inputs[:2], logits.bias, *logits.loss.inputs[1:]]
        values += logits.error.inputs[1:] if logits.error else []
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
            classes, scale, *ignored = (op.Gather(outer[value], rows) for value in error.inputs[1:])
            gradient = scattered_errors(log_prob, classes) * op.Where((positions < total).unsqueeze(1), scale, 0)
            gradient = op.Where(*ignored, 0, gradient) if ignored else gradient
            terms = [self._over_rows(node, gradient, rows, outer) for node in logits.summed]
            by_row = [_times(gradient, node, outer) for node in logits.by_row]
            return [so_far + term.cast(wide) for so_far, term in zip(sums, terms, strict=True)], [losses, *by_row]

        zeros = [full(self._sizes_of_sum(node, outer), 0, wide) for node in logits.summed]
        columns = [[], *([outer[x.operands[1]].shape[0 if x.attribute("transB") else 1]] for x in logits.by_row)]
        sums, stacks = recur(count, zeros, turn, [[size, *each] for each in columns])
        losses, *by_row = (
            x.reshape([count * size, *each]).slice(0, 0, total) for x, each in zip(stacks, columns, strict=True)
        )
        weight = Mask(labels, full([0, logits.classes], 0, wide), ignore_index).gathered(weights)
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
