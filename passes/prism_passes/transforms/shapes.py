"""The passes that write what the shape analysis finds into the program."""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from prism_passes.analysis.propagation import ShapeAnalysis, analyze, check_shapes
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import FLOAT32, FLOATS, INT64, TensorType
from prism_passes.errors import Diagnostic, ModelError, Place, UsageError, suggestion
from prism_passes.rewrite import Tensor, constant, op
from prism_passes.rules.idioms import scalar, select, zero
from prism_passes.transforms.formulas import formula_at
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
        known = [each for each in known if not only_for_ranks or hides_a_rank(each[0])]
        if not known and (only_for_ranks or not _take_only_valid_branch(analysis)):
            return analysis
        for node, condition in reversed(known):
            branch = node.regions["then_branch" if condition.all() else "else_branch"]
            node.supersede(*inline_region(branch, [], Builder(node)))


def _take_only_valid_branch(analysis: ShapeAnalysis) -> bool:
    """Of one If whose other branch cannot take its operands' sizes. The model still fails if that one is asked for."""
    for node in [node for node in analysis.program.walk() if node.is_a("If")][::-1] if analysis.faults else ():
        valid = [name for name, side in node.regions.items() if analysis.faults.keys().isdisjoint(side.nodes())]
        if len(valid) == 1 and all(map(node.program.tensor_type, node.regions[valid[0]].results)):
            results = inline_region(node.regions[valid[0]], [], Builder(node))
            with formula_at(node) as x:
                is_then = scalar(x(node.operands[0]))
                node.supersede(*x.write(_guarded(is_then if valid == ["then_branch"] else ~is_then, map(x, results))))
            return True
    return False


def _guarded(holds: Tensor, results: Iterable[Tensor]) -> list[Tensor]:
    """An index out of range stops a runtime. A chip may not look, and so gives NaN."""
    holds &= op.Gather(constant([1.0], FLOAT32), (~holds).cast(INT64)) > 0
    return [select(holds, y, math.nan if y.dtype in FLOATS else zero(y.dtype)) for y in results]


def input_named(program: Program, name: str) -> tuple[Value, TensorType]:
    arguments = {program.names[argument]: argument for argument in program.main.body.arguments}
    if name not in arguments or (declared := program.tensor_type(arguments[name])) is None:
        hint = suggestion(name, arguments) or f"; it has {', '.join(arguments) or 'none'}"
        raise UsageError(f"{program.file} has no input tensor '{name}'{hint}")
    return arguments[name], declared


@dataclass(frozen=True)
class FixInputShapes(Pass[None], name="fix-input-shapes"):
    """Fix the sizes of inputs. A size with a name is also fixed in the other inputs that use that name."""

    input_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)

    def apply(self, program: Program) -> None:
        shapes = self.input_shapes
        if not isinstance(shapes, Mapping):
            raise UsageError(f"input_shapes must be a dict, not {type(shapes).__name__}")
        if not shapes:
            return
        arguments = {program.names[argument]: argument for argument in program.main.body.arguments}
        dim_names, by_name = program.main.dim_names, dict[str, int]()
        for name, shape in shapes.items():
            _, declared = input_named(program, name)
            if not isinstance(shape, Sequence | np.ndarray) or not all(
                size is None or (isinstance(size, Integral) and size >= 0) for size in shape
            ):
                raise UsageError(f"the shape of '{name}' must be a sequence of sizes from 0 up, or None")
            given = TensorType(declared.dtype, tuple(None if size is None else int(size) for size in shape))
            if (merged := declared.merged(given)) is None:
                sizes = f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
                raise UsageError(
                    f"input '{name}' is {declared.described(dim_names.get(name))}, which {sizes} does not fit"
                )
            for axis, dim_name in dim_names.get(name, {}).items():
                if (size := shape[axis]) is not None and by_name.setdefault(dim_name, size) != size:
                    raise UsageError(
                        f"the size '{dim_name}' is given as both {by_name[dim_name]} and {size}; make them equal"
                    )
            program.set_type(arguments[name], str(merged))
        for name, argument in arguments.items():
            if (tensor := program.tensor_type(argument)) and tensor.shape:
                named = [
                    by_name.get(dim_names.get(name, {}).get(axis, ""), size) for axis, size in enumerate(tensor.shape)
                ]
                program.set_type(argument, str(TensorType(tensor.dtype, tuple(named))))
        try:
            if analyze(program).faults:
                take_known_branches(program)
            # Some exporters declare an output's batch size as 1, whatever the input's.
            check_shapes(
                program,
                strict=True,
                spared=[
                    x for x in map(program.producer, program.main.body.results) if x and x.is_a("Cast", "Identity")
                ],
            )
        except ModelError as error:
            cause = error.diagnostics[0]
            raise ModelError.at(cause.place, f"{cause.message}; check the sizes in --input-shape") from None


def _cut_before(node: Node) -> str:
    program = node.program
    computed = [x for x in node.operands if x in program.names and (each := program.producer(x)) and each.operands]
    is_outermost = computed and node in program.main.body.nodes()
    example = (
        f", as with --outputs {shlex.quote(','.join(map(program.names.__getitem__, computed)))}" if is_outermost else ""
    )
    return f"leave that part to the host{example}"


def dynamic_sizes(program: Program, target: str) -> list[Diagnostic]:
    """Where the sizes that are known only at run time come from."""

    def is_dynamic(value: Value | None) -> bool:
        return value is not None and ((tensor := program.tensor_type(value)) is None or not tensor.is_static)

    def example(argument: Value) -> str:
        tensor = program.tensor_type(argument)
        shape = tensor.shape if tensor and tensor.shape else [None]
        sizes = "x".join("N" if size is None else str(size) for size in shape)
        return f"--input-shape {shlex.quote(f'{program.names[argument]}={sizes}')}"

    needs = f"{target} needs static shapes"
    if inputs := list(filter(is_dynamic, program.main.body.arguments)):
        return [Diagnostic(Place(program.file), f"{needs}; give {' '.join(map(example, inputs))}")]
    return [
        node.diagnostic(f"the size of its result is known only at run time, and {needs}; {_cut_before(node)}")
        for node in program.walk()
        if any(is_dynamic(x) and program.is_used(x) for x in node.outputs) and not any(map(is_dynamic, node.inputs))
    ]
