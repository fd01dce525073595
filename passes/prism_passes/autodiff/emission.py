"""Adding to a graph: formulas, inputs and outputs."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnx import helper

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import FLOATS, TensorType
from prism_passes.errors import ModelError, Refusal, UsageError, suggestion
from prism_passes.rewrite import Tensor
from prism_passes.rewrite.call import Operand
from prism_passes.rewrite.plan import Plan, Written, emit_plan
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.rewrite.trace import Trace
from prism_passes.targets.files import load_target
from prism_passes.transforms.passes import Pass


class Emitter:
    """Writes in the model's opset, in front of a node or else at the end, and where it can what `target` takes."""

    def __init__(self, program: Program, before: Node | None = None, *, target: str | None = "onnxruntime") -> None:
        self.program = program
        self.opset = program.opsets.setdefault("", ROOMY_OPSET)
        self.caveats: dict[str, None] = {}
        self._before = before
        self._preferred = Planner(load_target(target), self.opset) if target else None
        self._any_route = Planner(EVERYTHING, self.opset)
        self._written: Written = {}

    def at(self, before: Node) -> "Emitter":
        """One for another place, which shares the routes and the caveats."""
        other = copy.copy(self)
        other._before, other._written = before, {}
        return other

    @property
    def place(self) -> Node:
        place = self._before or self.program.main.body.terminator
        assert place is not None
        return place

    def plan(self, trace: Trace) -> Plan:
        if self._preferred:
            with suppress(Refusal):
                return self._preferred.route(trace)
        return self._any_route.route(trace)

    def write(self, plan: Plan, inputs: Sequence[Value | None], name: str) -> list[Value | None]:
        self.caveats.update(dict.fromkeys(plan.caveats))
        return emit_plan(plan, inputs, Builder(self.place), name, shared=self._written)

    def apply(
        self, formula: Callable[..., Tensor | Sequence[Tensor]], inputs: Sequence[Value], name: str
    ) -> list[Value]:
        """The formula's results, for these inputs. Its nodes are named `name/Operator`."""
        try:
            trace = Trace.of_formula(formula, list(map(self._operand, inputs)), self.opset)
            return [value for value in self.write(self.plan(trace), inputs, name) if value is not None]
        except Refusal as refusal:
            raise ModelError.about(self.program.file, f"cannot add '{name}': {refusal}") from None

    def _operand(self, value: Value) -> Operand:
        if (tensor := self.program.tensor_type(value)) is None:
            raise Refusal(f"'{self.program.names.get(value)}' is not known to be a tensor", "declare it in value_info")
        return Operand(tensor)


@dataclass(frozen=True)
class AbsorbTransposes(Pass[None], name="absorb-transposes"):
    """Write the transpose of a new Gemm as one Gemm: (A B)^T is B^T A^T."""

    def apply(self, program: Program) -> None:
        for node in program.main.body.nodes():
            product = program.producer(node.operands[0]) if not node.erased and node.is_a("Transpose") else None
            if product and _can_absorb(product, node):
                flags = {"transA": 1 - product.attribute("transB"), "transB": 1 - product.attribute("transA")}
                attributes = flags | {"alpha": product.attribute("alpha")}
                protos = map(helper.make_attribute, attributes, attributes.values())
                result_types = [program.spelling(node.results[0])]
                turned = Builder(node).add(
                    product.operator, product.inputs[::-1], result_types, protos, name=product.name
                )
                node.supersede(turned.results[0])


def _can_absorb(product: Node, transpose: Node) -> bool:
    program = product.program
    if not product.is_a("Gemm") or product.source is not None or len(product.inputs) != 2:
        return False
    is_of_matrices = all((x := program.tensor_type(value)) and x.rank == 2 for value in product.operands[:2])
    is_swap = transpose.attribute("perm") in (None, [1, 0])
    return is_of_matrices and is_swap and program.users(product.results[0]) == [transpose]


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

    def free_name(self, wish: str) -> str:
        """With a number from 2 up, if it is taken."""
        return next(
            name for number in itertools.count(1) if not self.is_taken(name := wish + str(number) * (number > 1))
        )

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
