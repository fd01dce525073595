"""Fixing the sizes of inputs, and finding those that stay dynamic."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Diagnostic, ModelError, Place, UsageError, suggestion
from prism_passes.transforms.shape_inference import infer_shapes


def fix(program: Program, shapes: Mapping[str, Sequence[int]]) -> None:
    """A size with a name is also fixed in the other inputs that use that name."""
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
            named = [by_name.get(dim_names.get(name, {}).get(axis, ""), size) for axis, size in enumerate(tensor.shape)]
            program.set_type(argument, str(TensorType(tensor.dtype, tuple(named))))
    try:
        infer_shapes(program, strict=True)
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
