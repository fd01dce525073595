"""New weights for fine-tuning: low-rank adapters beside a model's products, and a new last layer."""

import fnmatch
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prism_passes.analysis.propagation import analyze
from prism_passes.autodiff.codes import OpenQuantizedProducts
from prism_passes.autodiff.emission import float_value
from prism_passes.autodiff.frozen_weights import LOW_BIT_PRODUCT
from prism_passes.autodiff.options import require_count, with_defaults
from prism_passes.autodiff.origins import is_made_up, layer_of, unused_name
from prism_passes.autodiff.parameters import float_type
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value, Weight
from prism_passes.dialect.types import FLOAT32, FLOAT64, Array, DType, TensorType
from prism_passes.errors import ModelError, UsageError, suggestion
from prism_passes.transforms.formulas import formula_at
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.passes import Pass, run_all

_WAYS_TO_A_WEIGHT = "Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose"
_AFTER_A_HEAD = "Cast", "DequantizeLinear", "Identity", "LogSoftmax", "QuantizeLinear", "Sigmoid", "Softmax"


@dataclass(frozen=True)
class Merge:
    """An adapter that can be added to its weight, which nothing else reads."""

    weight: str
    down: str
    up: str
    scale: float
    is_by_output: bool
    """Whether the weight is stored as [outputs, inputs]."""

    def change(self, arrays: Mapping[str, Array]) -> Array:
        product: Array = arrays[self.up] @ arrays[self.down] * self.scale
        return product if self.is_by_output else product.T


@dataclass(frozen=True)
class Adapted:
    weights: dict[str, Array] = field(default_factory=dict)
    """The new ones, as they start."""
    merges: list[Merge] = field(default_factory=list)


@dataclass(frozen=True)
class _Linear:
    """A layer that multiplies rows by a stored matrix."""

    node: Node
    x: Value
    y: Value
    stored: Value
    shape: tuple[int, int]
    """Outputs and inputs."""
    dtype: DType
    is_by_output: bool | None
    """None unless the stored numbers are the very factors."""

    @property
    def name(self) -> str:
        own = self.node.program.names.get(self.stored, "")
        return own.removesuffix(".weight") if own.endswith(".weight") else layer_of(self.node) or own

    @property
    def spellings(self) -> set[str]:
        return {self.name, f"{self.name}.weight", self.node.name, self.node.program.names.get(self.stored, "")} - {""}


def _linear(node: Node) -> _Linear | None:
    program, is_low_bit = node.program, str(node.operator) == LOW_BIT_PRODUCT
    if not (is_low_bit or node.is_a("Gemm", "MatMul", "MatMulInteger")) or node.attribute("transA"):
        return None
    (x, stored, *_), y, is_by_output = node.operands, node.results[0], bool(node.attribute("transB"))
    sizes = (node.attribute("K"), node.attribute("N")) if is_low_bit else program.shape(stored) or ()
    shape, is_plain = sizes if is_by_output else sizes[::-1], not is_low_bit and node.attribute("alpha") in (None, 1)
    while (link := program.producer(stored)) and link.is_a(*_WAYS_TO_A_WEIGHT):
        is_by_output ^= link.is_a("Transpose") and link.attribute("perm") != [0, 1]
        is_plain &= link.is_a("Identity", "Transpose") and bool(link.only_user)
        stored = link.operands[0]
    if node.is_a("MatMulInteger"):  # between a DynamicQuantizeLinear, and a Cast and a Mul by the scales
        quantizer, scaled = program.producer(x), (cast := node.only_user) and cast.is_a("Cast") and cast.only_user
        if not (quantizer and quantizer.is_a("DynamicQuantizeLinear") and scaled and scaled.is_a("Mul")):
            return None
        x, y = quantizer.operands[0], scaled.results[0]
    tensor, own = float_type(program, x), float_type(program, stored)
    if len(shape) != 2 or not all(shape) or tensor is None or not program.loader(stored):
        return None
    is_plain &= own is not None and own.dtype in (FLOAT32, FLOAT64) and len(program.users(stored)) == 1
    return _Linear(node, x, y, stored, (shape[0] or 0, shape[1] or 0), tensor.dtype, is_by_output if is_plain else None)


def _lora_options(*, rank: int = 8, alpha: Any = None, seed: int = 0) -> None: ...
def _head_options(*, classes: Any, seed: int = 0) -> None: ...


@dataclass(frozen=True)
class Adapt(Pass[Adapted], name="adapt"):
    """Put a new last layer in a classifier, and low-rank adapters beside the layers that the globs match."""

    lora: Sequence[str] = ()
    lora_options: Mapping[str, Any] = field(default_factory=dict)
    head: Mapping[str, Any] = field(default_factory=dict)
    of: str | None = None
    omits_merged: bool = False
    """Leave out the adapters that can be added to their weights."""

    def __bool__(self) -> bool:
        return bool(self.lora or self.head)

    def apply(self, program: Program) -> Adapted:
        run_all([InlineFunctions(), OpenQuantizedProducts()], program)
        analyze(program)
        editor = _Editor(program)
        if self.head:
            editor.replace_head(self.of, **with_defaults(_head_options, self.head, "the head"))
        if self.lora:
            options = with_defaults(_lora_options, self.lora_options, "LoRA")
            editor.add_adapters(self.lora, self.omits_merged, **options)
        return editor.adapted


class _Editor:
    def __init__(self, program: Program) -> None:
        self._program, self.adapted = program, Adapted()
        self._taken, self._old = {*program.names.values(), *program.main.result_names}, [*program.main.body.walk()]

    def _weight(self, wish: str, array: Array, dtype: DType) -> Value:
        name, array = unused_name(wish, self._taken), array.astype(dtype)
        node = Builder(self._program.main.body.nodes()[0]).weight(Weight(TensorType.of_array(array), array.copy))
        node.is_initializer, node.origin, self.adapted.weights[name] = True, None, array
        self._program.names[node.results[0]] = name
        return node.results[0]

    def replace_head(self, of: str | None, *, classes: int, seed: int) -> None:
        require_count("classes", classes)
        program, (name, value, _), after = self._program, float_value(self._program, of), []
        while (node := program.producer(value)) and node.is_a(*_AFTER_A_HEAD):
            after.append(node)
            value = node.operands[0]
        sources = [
            value,
            *(node.operands if node and node.is_a("Add") and any(map(program.loader, node.operands)) else ()),
        ]
        layer = next((each for each in self._layers() if each.y in sources), None)
        if node is None or layer is None:
            problem = f"'{name}' does not come from a product with a matrix of weights, so --head has none to replace"
            raise ModelError.about(program.file, f"{problem}; name the last layer's result with --of")
        while after and after[-1].is_a("DequantizeLinear", "QuantizeLinear"):  # their range is that of the old scores
            node = after.pop()
        if reader := next(_foreign_readers(node, after), None):
            problem = f"it reads the old classes of '{name}'; cut it off first, with decompose --outputs"
            raise ModelError(reader.diagnostic(problem))
        random, bound = _random(seed), 1 / math.sqrt(layer.shape[1])
        shapes = {"head.weight": (classes, layer.shape[1]), "head.bias": (classes,)}
        weight, bias = (self._weight(key, random.uniform(-bound, bound, x), layer.dtype) for key, x in shapes.items())
        node.name, node.origin = "/head/Gemm", None
        with formula_at(node) as x:
            (scores,) = x.write([x(layer.x) @ x(weight).swap(0, 1) + x(bias)])
        for each in after:
            program.set_type(each.results[0], str(TensorType(program.tensor_type(each.results[0]).dtype)))  # type: ignore[union-attr]
        changed = {node.results[0], *(each.results[0] for each in after)}
        outputs = zip(program.main.result_names, program.main.body.results, strict=True)
        program.main.retyped_results |= {key for key, result in outputs if result in changed}
        program.keeps_value_info = False
        node.supersede(scores)
        analyze(program)

    def _layers(self) -> Iterator[_Linear]:
        return filter(None, (_linear(node) for node in self._old if not node.erased))

    def add_adapters(self, globs: Collection[str], omits_merged: bool, *, rank: int, alpha: Any, seed: int) -> None:
        require_count("rank", rank)
        if alpha is not None and (isinstance(alpha, bool) or not isinstance(alpha, int | float) or not alpha > 0):
            raise UsageError(f"alpha is {alpha!r}, but must be a number above 0")
        program, random, scale, pairs = self._program, _random(seed), (alpha or rank) / rank, dict[Value, Any]()
        for layer in self._matching(globs)[::-1]:  # a layer's result is replaced, and may be the next one's input
            if layer.stored not in pairs:  # a layer that is called twice has one adapter
                (width, depth), stem = layer.shape, "lora" if is_made_up(layer.name) else layer.name
                down = random.uniform(-1, 1, (rank, depth)) / math.sqrt(depth)
                arrays = {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": np.zeros((width, rank))}
                pairs[layer.stored] = [self._weight(name, array, layer.dtype) for name, array in arrays.items()]
            down, up = pairs[layer.stored]
            if layer.is_by_output is not None and layer.stored in program.names:
                weight, first, second = (program.names[each] for each in (layer.stored, down, up))
                self.adapted.merges.append(Merge(weight, first, second, scale, layer.is_by_output))
                if omits_merged:
                    for each in down, up:
                        program.producer(each).erase()  # type: ignore[union-attr]
                    continue
            self._add_branch(layer, down, up, scale)

    def _matching(self, globs: Collection[str]) -> list[_Linear]:
        layers, chosen = list(self._layers()), set[Node]()
        for glob in globs:
            if not (found := [x.node for x in layers if any(fnmatch.fnmatchcase(name, glob) for name in x.spellings)]):
                problem = f"--lora '{glob}' matches no layer of {self._program.file} that multiplies by a matrix"
                known = sorted({x.name for x in layers})
                raise UsageError(problem + (suggestion(glob, known) or f"; it has {', '.join(known[:4]) or 'none'}"))
            chosen.update(found)
        return [layer for layer in layers if layer.node in chosen]

    def _add_branch(self, layer: _Linear, down: Value, up: Value, scale: float) -> None:
        program, last = self._program, self._program.producer(layer.y)
        assert last is not None
        copy = Builder(last).copy(last, {x: x for x in last.operands})
        program.names.pop(copy.results[0], None)
        last.name, last.origin = f"{layer.name}.lora", None
        with formula_at(last) as x:
            low = x(layer.x) @ x(down).swap(0, 1)
            last.replace_with(x.write([x(copy.results[0]) + (low if scale == 1 else low * scale) @ x(up).swap(0, 1)]))


def _random(seed: int) -> np.random.Generator:
    require_count("seed", seed, least=0)
    return np.random.default_rng(seed)


def _foreign_readers(last: Node, after: Collection[Node]) -> Iterator[Node]:
    users = (user for node in (last, *after) for user in node.program.users(node.results[0]))
    return (user for user in users if not user.is_structural and user not in after and not user.is_a("ArgMax"))
