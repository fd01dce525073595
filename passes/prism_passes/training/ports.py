"""The main graph's values by name, and new inputs and outputs."""

from collections.abc import Mapping

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOATS, TensorType
from prism_passes.errors import ModelError, UsageError, suggestion


def named_values(program: Program) -> dict[str, Value]:
    body = program.main.body
    values = [*body.arguments, *(value for node in body.nodes() for value in node.results)]
    named = {program.names[value]: value for value in values if value in program.names}
    return named | dict(zip(program.main.result_names, body.results, strict=True))


def float_value(program: Program, name: str | None) -> tuple[str, Value, TensorType]:
    """The value of this name, or else the first output."""
    values, outputs = named_values(program), program.main.result_names
    if name is None and not outputs:
        raise ModelError.about(program.file, "it has no output; name a value with --of")
    name = outputs[0] if name is None else name
    if name not in values:
        hint = suggestion(name, values) or f"; its outputs are {', '.join(outputs)}"
        raise UsageError(f"{program.file} has no value '{name}'{hint}")
    tensor = program.tensor_type(values[name])
    if tensor is None or tensor.dtype not in FLOATS:
        problem = f"'{name}' is {program.described_type(values[name])}, which has no gradient"
        raise ModelError.about(program.file, f"{problem}; name a float tensor with --of")
    return name, values[name], tensor


class Ports:
    """An inner value gives up its name to a new input or output."""

    def __init__(self, program: Program) -> None:
        self._program, self._main = program, program.main
        self._holders: dict[str, list[Value]] = {}
        inputs = [program.names[argument] for argument in self._main.body.arguments]
        self._input_labels = {label for name in inputs for label in self._main.dim_names.get(name, {}).values()}
        for value, name in program.names.items():
            self._holders.setdefault(name, []).append(value)

    def is_taken(self, name: str) -> bool:
        names = self._program.names
        return name in self._main.result_names or any(names[x] == name for x in self._main.body.arguments)

    def add_input(self, name: str, tensor: TensorType, dim_names: Mapping[int, str] | None = None) -> Value:
        """Exporters invent names for an output's sizes, even one name for unequal sizes. Those are not kept."""
        self._claim(name, {axis: label for axis, label in (dim_names or {}).items() if label in self._input_labels})
        return self._main.add_argument(str(tensor), name)

    def add_output(self, name: str, value: Value, dim_names: Mapping[int, str] | None = None) -> None:
        self._claim(name, dim_names)
        self._main.add_result(value, name)

    def _claim(self, name: str, dim_names: Mapping[int, str] | None) -> None:
        if self.is_taken(name):
            raise ModelError.about(self._program.file, f"it has an input or output '{name}' already; rename that one")
        for value in self._holders.pop(name, ()):
            if self._program.names.get(value) == name:
                del self._program.names[value]
        self._main.dim_names[name] = dict(dim_names or {})
