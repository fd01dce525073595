"""The passes that write what the shape analysis finds into the program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from prism_passes.analysis.propagation import ShapeAnalysis, analyze, check_shapes
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Diagnostic, ModelError, Place, UsageError, suggestion
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class InferShapes(Pass[None], name="shape-inference"):
    """Infer the type and shape of each value."""

    def apply(self, program: Program) -> None:
        check_shapes(program, strict=True)


@dataclass(frozen=True)
class FoldConstants(Pass[None], name="fold-constants"):
    """Fold small constants, the arithmetic on static shapes, and each If whose condition is known."""

    def apply(self, program: Program) -> None:
        analysis = take_known_branches(program)
        for node in reversed(list(program.walk())):  # so that a chain of known values becomes one constant
            analysis.materialize_results(node)


@dataclass(frozen=True)
class TakeKnownBranches(Pass[None], name="take-known-branches"):
    """Put in the place of each If with a known condition the branch that it takes."""

    def apply(self, program: Program) -> None:
        take_known_branches(program)


def take_known_branches(program: Program, *, only_for_ranks: bool = False) -> ShapeAnalysis:
    def hides_a_rank(choice: Node) -> bool:
        sides = [[len(program.shape(x) or ()) for x in side.results] for side in choice.regions.values()]
        return sides[0] != sides[1]

    while True:
        analysis = analyze(program)
        choices = [
            (node, analysis.shaped(node.operands[0]))
            for node in program.walk()
            if node.region_count and node.is_a("If")
        ]
        known = [(node, x.constant) for node, x in choices if x and x.constant is not None]
        if not (known := [each for each in known if not only_for_ranks or hides_a_rank(each[0])]):
            return analysis
        for node, condition in reversed(known):
            branch = node.regions["then_branch" if condition.all() else "else_branch"]
            node.supersede(*inline_region(branch, [], Builder(node)))


@dataclass(frozen=True)
class FixInputShapes(Pass[None], name="fix-input-shapes"):
    """Fix the sizes of inputs. A size with a name is also fixed in the other inputs that use that name."""

    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def apply(self, program: Program) -> None:
        shapes = self.input_shapes
        if not isinstance(shapes, Mapping):
            raise UsageError(f"input_shapes must be a dict, not {type(shapes).__name__}")
        if not shapes:
            return
        arguments = {program.names[argument]: argument for argument in program.main.body.arguments}
        dim_names, by_name = program.main.dim_names, dict[str, int]()
        for name, shape in shapes.items():
            declared = program.tensor_type(arguments[name]) if name in arguments else None
            if declared is None:
                hint = suggestion(name, arguments) or f"; it has {', '.join(arguments) or 'none'}"
                raise UsageError(f"{program.file} has no input tensor '{name}'{hint}")
            if not isinstance(shape, Sequence | np.ndarray) or not all(
                isinstance(size, Integral) and size >= 0 for size in shape
            ):
                raise UsageError(f"the shape of '{name}' must be a sequence of sizes from 0 up")
            old = (None,) * len(shape) if declared.shape is None else declared.shape
            if len(old) != len(shape) or any(size not in (None, new) for size, new in zip(old, shape, strict=True)):
                raise UsageError(
                    f"input '{name}' is {declared.described(dim_names.get(name))}, which {[*shape]} does not fit"
                )
            for axis, dim_name in dim_names.get(name, {}).items():
                if by_name.setdefault(dim_name, shape[axis]) != shape[axis]:
                    sizes = f"{by_name[dim_name]} and {shape[axis]}"
                    raise UsageError(f"the size '{dim_name}' is given as both {sizes}; make them equal")
            program.set_type(arguments[name], str(TensorType(declared.dtype, tuple(map(int, shape)))))
        for name, argument in arguments.items():
            if (tensor := program.tensor_type(argument)) and tensor.shape:
                named = [
                    by_name.get(dim_names.get(name, {}).get(axis, ""), size) for axis, size in enumerate(tensor.shape)
                ]
                program.set_type(argument, str(TensorType(tensor.dtype, tuple(named))))
        try:
            check_shapes(program, strict=True)
        except ModelError as error:
            cause = error.diagnostics[0]
            raise ModelError.at(cause.place, f"{cause.message}; check the sizes in --input-shape") from None


def dynamic_sizes(program: Program, target: str) -> list[Diagnostic]:
    """Where the sizes that are known only at run time come from."""

    def is_dynamic(value: Value | None) -> bool:
        return value is not None and ((tensor := program.tensor_type(value)) is None or not tensor.is_static)

    def example(argument: Value) -> str:
        tensor = program.tensor_type(argument)
        shape = tensor.shape if tensor and tensor.shape else [None]
        return f"--input-shape {program.names[argument]}={'x'.join('N' if n is None else str(n) for n in shape)}"

    needs = f"{target} needs static shapes"
    if inputs := list(filter(is_dynamic, program.main.body.arguments)):
        return [Diagnostic(Place(program.file), f"{needs}; give {' '.join(map(example, inputs))}")]
    return [
        node.diagnostic(f"the size of its result is known only at run time, and {needs}")
        for node in program.walk()
        if any(is_dynamic(x) and program.is_used(x) for x in node.outputs) and not any(map(is_dynamic, node.inputs))
    ]
