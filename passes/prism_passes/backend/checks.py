"""What a program must be for it to be compiled, and what a module must check as it runs."""

from dataclasses import dataclass

from prism_passes.analysis.propagation import ShapeAnalysis
from prism_passes.analysis.shaped import Constraints, Shaped, infers, is_small
from prism_passes.analysis.shapes.layout import squeeze
from prism_passes.backend.emit.folds import forbid
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, lowers
from prism_passes.backend.emit.narrowing import require_type
from prism_passes.backend.selection import Compilable, DevicePass
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import Diagnostic, ModelError, Refusal
from prism_passes.rewrite import require
from prism_passes.rewrite.planner import can_decompose
from prism_passes.transforms.passes import Pass

_SIZES = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), 0),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), 1),
    "MaxUnpool": 2,
    "Resize": 3,
    "STFT": 3,
}
"""Which input holds them."""


@dataclass(frozen=True)
class ReinferShapes(Pass[None], name="reinfer-shapes"):
    """Infer every size from the inputs alone, since a module would not survive a wrong declaration."""

    def apply(self, program: Program) -> None:
        program.is_compiled = True
        ShapeAnalysis(program, trusts_declarations=False).run()


@dataclass(frozen=True)
class CheckCompilable(DevicePass, name="check-compilable"):
    """Refuse inputs of unknown rank, and operators that have no lowering and no rule."""

    def apply(self, program: Program) -> None:
        target, unknown = Compilable(self.hardware), dict[str, Node]()
        for node in program.main.body.walk():
            operator = node.operator
            if operator.domain == KERNELS or not (target.lists(operator) or can_decompose(operator.standardized)):
                unknown.setdefault(str(operator), node)
        if unknown:
            raise ModelError(*map(_unknown_operator, unknown.values()))
        for argument in program.main.body.arguments:
            declared, users = program.tensor_type(argument), program.users(argument)
            try:
                reader = f", which {users[0]} reads," if users else ""
                problem = f"it{reader} is not a tensor of known rank"
                require(declared and declared.shape is not None, problem, "declare its shape (sizes may stay dynamic)")
                assert declared is not None
                require_type(self.hardware, declared.dtype)
            except Refusal as refusal:
                name = program.names[argument]
                raise ModelError.about(program.file, f"input '{name}' cannot be compiled: {refusal}") from None


def _unknown_operator(node: Node) -> Diagnostic:
    version = "" if node.operator.domain else f" in opset {node.operator.opset}"
    problem = f"cannot be compiled: it has no lowering and no rule{version}"
    return node.diagnostic(f"{problem}; run this model on onnxruntime instead")


@dataclass(frozen=True)
class InsertChecks(Pass[None], name="insert-checks"):
    """Check at run time what a node's route would let pass, and have every check blame the model's own node."""

    def apply(self, program: Program) -> None:
        for node in list(program.walk()):
            node.title, inputs = str(node), dict(enumerate(node.inputs))
            if node.is_a(*_SIZES):
                _insert("check_sizes", inputs.get(_SIZES[node.operator.kind]), node)
            if node.is_a("Resize", "Upsample"):
                _insert("check_scales", inputs.get(1 if node.operator.opset < 11 else 2), node)
            if node.is_a("Squeeze") and len(inputs) == 1 and not node.attributes:  # its rank alone may be read
                _insert("check_squeeze", inputs[0], node)


def _insert(kind: str, value: Value | None, node: Node) -> None:
    if value is not None:
        Builder(node).add(node.program.operator(kind, KERNELS), [value], [])


@infers("prism.check_sizes")
def check_sizes(c: Constraints, sizes: Shaped) -> list[Shaped]:
    c.require_room([c.as_size(size) for size in c.integers(sizes, "its sizes")] if is_small(sizes.shape) else [])
    return []


@infers("prism.check_squeeze")
def check_squeeze(c: Constraints, x: Shaped) -> list[Shaped]:
    squeeze(c, x, None)
    return []


@lowers("prism.check_scales")
def check_scales(f: FunctionBuilder, scales: TensorValue) -> list[TensorValue]:
    if scales.constant is None or not ((scales.constant > 0) & (scales.constant < 2**31)).all():
        forbid(f, scales, lambda scale: ~((scale > 0) & (scale < 2**31)), "a scale is not between 0 and 2^31")
    return []
