"""Operators, their schemas at each opset, and their names in the dialect (which are onnx-mlir's)."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnx import AttributeProto, defs
from onnx.defs import OpSchema

from prism_passes.errors import ModelError

T = TypeVar("T")

NEWEST_OPSET = 29
"""The newest opset that the rules were checked against, whatever the installed onnx knows."""
ROOMY_OPSET = 18
"""It has what most routes need, and most runtimes take it."""
CUSTOM = "onnx.Custom"
ML = "ai.onnx.ml"
KERNELS = "prism"
"""The domain, and the dialect, of the operators that exist only while a model is compiled."""
CROSS_ENTROPY, LIKELIHOOD = LOSSES = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"
RANDOM = (
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
RENAMED_ATTRIBUTES = {"Pad": ("value", "constant_value"), "TopK": ("k", "K")}
"""The old and the new name of an attribute that changed it when it became an input."""

_AXES_AS_ATTRIBUTE = ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Prod", "SumSquare")
# For each operator: the suffix of each versioned name, and the last opset that goes by that name.
_VERSIONED_NAMES: dict[str, dict[int, int]] = {
    "Clip": {6: 10, 11: 11, 12: 12},
    "DFT": {17: 19},
    "GridSample": {16: 19},
    "GroupNormalization": {18: 20},
    "Pad": {2: 10, 11: 12, 13: 17, 18: 18},
    **{f"Reduce{kind}": {13: 17} for kind in _AXES_AS_ATTRIBUTE},
    "ReduceMax": {13: 17, 18: 19},
    "ReduceMin": {13: 17, 18: 19},
    "ReduceSum": {11: 12},
    "Resize": {10: 10, 11: 12, 13: 17, 18: 18},
    "Softmax": {11: 12},
    "Split": {11: 12, 13: 17},
    "Squeeze": {11: 12},
    "Unsqueeze": {11: 12},
    "Upsample": {7: 8},
}
_SINGLE_OUTPUT_NAMES = {"MaxPool": "MaxPoolSingleOut", "BatchNormalization": "BatchNormalizationInferenceMode"}
EXTRAS = {
    *("onnx.ConcatShapeTranspose", "onnx.Dim", "onnx.DimGroup", "onnx.Im2Col", "onnx.LayoutTransform"),
    *("onnx.PrintSignature", "onnx.RMSLayerNormalization", "onnx.ShapeTransform", "onnx.UpsampleAndPad"),
}
"""The operators that onnx-mlir adds to the standard's."""
# onnxruntime defined these in the default domain before the standard did.
_EARLY_IN_ONNXRUNTIME = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")


@functools.cache
def _histories() -> dict[tuple[str, str], list[OpSchema]]:
    histories: dict[tuple[str, str], list[OpSchema]] = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if schema.since_version <= NEWEST_OPSET:
            histories.setdefault((schema.domain, schema.name), []).append(schema)
    return histories


def history(kind: str, domain: str = "") -> Sequence[OpSchema]:
    """Every schema of an operator, oldest first."""
    return _histories().get((domain, kind), ())


@functools.cache
def standard_domains() -> Mapping[str, str]:
    """The domain of each standard operator."""
    return {kind: domain for domain, kind in sorted(_histories(), reverse=True)}


def check_is_known(opset: int, file: str) -> None:
    if opset > NEWEST_OPSET:
        problem = f"opset {opset} is newer than {NEWEST_OPSET}, the newest known"
        raise ModelError.about(file, f"{problem}; upgrade onnx-prism")


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def kind_of(attribute: OpSchema.Attribute) -> AttributeProto.AttributeType:
    return attribute.type.value  # type: ignore[attr-defined, no-any-return]


def parameter_at(parameters: Sequence[OpSchema.FormalParameter], index: int) -> OpSchema.FormalParameter | None:
    if index < len(parameters):
        return parameters[index]
    return parameters[-1] if is_variadic(parameters) else None


def is_variadic(parameters: Sequence[OpSchema.FormalParameter]) -> bool:
    return bool(parameters) and parameters[-1].option == OpSchema.FormalParameterOption.Variadic


def without_trailing_none(items: Iterable[T | None]) -> list[T | None]:
    """ONNX leaves out the optional inputs and outputs at the end."""
    kept = list(items)
    while kept and kept[-1] is None:
        kept.pop()
    return kept


@dataclass(frozen=True)
class Operator:
    kind: str
    domain: str
    opset: int

    @functools.cached_property
    def schema(self) -> OpSchema | None:
        known = [schema for schema in history(self.kind, self.domain) if schema.since_version <= self.opset]
        return known[-1] if known else None

    @functools.cached_property
    def attribute_schemas(self) -> Mapping[str, OpSchema.Attribute]:
        return self.schema.attributes if self.schema else {}

    @functools.cached_property
    def region_names(self) -> tuple[str, ...]:
        if self.kind == "If":
            return "then_branch", "else_branch"
        return tuple(name for name, schema in self.attribute_schemas.items() if schema.type == OpSchema.AttrType.GRAPH)

    @functools.cached_property
    def is_standard(self) -> bool:
        if self.schema is None and self.kind in _EARLY_IN_ONNXRUNTIME:
            return False
        return bool(history(self.kind, self.domain))

    @functools.cached_property
    def standardized(self) -> "Operator":
        """Itself, or the standard's operator that onnxruntime had ahead of its time."""
        if self.schema is None and self.kind in _EARLY_IN_ONNXRUNTIME and not self.domain:
            return operator(self.kind, "", history(self.kind)[0].since_version)
        return self

    def is_later_default(self, attribute: AttributeProto) -> bool:
        """Whether the attribute only joined the operator in a later opset, and has its default value."""
        if self.schema is None or attribute.name in self.attribute_schemas:
            return False
        later = history(self.kind, self.domain)[-1].attributes.get(attribute.name)
        return later is not None and later.default_value == attribute

    def dialect_name(self, result_count: int) -> str:
        if not self.is_standard:
            return str(self) if self.domain == KERNELS else CUSTOM
        if result_count == 1 and self.kind in _SINGLE_OUTPUT_NAMES:
            return f"onnx.{_SINGLE_OUTPUT_NAMES[self.kind]}"
        suffixes = [f"V{suffix}" for suffix, last in _VERSIONED_NAMES.get(self.kind, {}).items() if self.opset <= last]
        return f"onnx.{self.kind}{suffixes[0] if suffixes else ''}"

    @functools.cached_property
    def layout(self) -> Callable[[int], tuple[str, int, int]]:
        """From a node's number of results: its name in the dialect, and the fewest operands and results it has there.

        As in onnx-mlir, an operation has every operand and result of its schema.
        """

        @functools.cache
        def layout(result_count: int) -> tuple[str, int, int]:
            name, schema = self.dialect_name(result_count), self.schema
            if name == CUSTOM or schema is None:
                return name, 0, 0
            has_all_results = not is_variadic(schema.outputs) and name == self.dialect_name(0)
            operand_count = 0 if is_variadic(schema.inputs) else schema.max_input
            return name, operand_count, schema.max_output if has_all_results else 0

        return layout

    def __hash__(self) -> int:
        return hash(self.kind)

    def __str__(self) -> str:
        return f"{self.domain}.{self.kind}" if self.domain else self.kind


@functools.lru_cache(maxsize=4096)
def operator(kind: str, domain: str, opset: int) -> Operator:
    """A shared instance, so that its schema is looked up once."""
    return Operator(kind, domain, opset)


@functools.cache
def _special_names() -> dict[str, tuple[str, range]]:
    names = {name: (kind, range(1, NEWEST_OPSET + 1)) for kind, name in _SINGLE_OUTPUT_NAMES.items()}
    for kind, versions in _VERSIONED_NAMES.items():
        first = 1
        for suffix, last in versions.items():
            names[f"{kind}V{suffix}"] = kind, range(first, last + 1)
            first = last + 1
        names[kind] = kind, range(first, NEWEST_OPSET + 1)
    return names


@functools.lru_cache(maxsize=4096)
def read_name(dialect_name: str) -> tuple[str, range]:
    """The operator that a name in the dialect stands for, and the opsets in which it goes by that name."""
    name = dialect_name.removeprefix("onnx.")
    return _special_names().get(name, (name, range(1, NEWEST_OPSET + 1)))
