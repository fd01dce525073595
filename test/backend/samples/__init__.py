"""Uses of each operator, on which the shared tests run its rules. Every module in this folder adds some."""

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from support import data_of, declare, model_of, onnx_cases, run_onnxruntime
from support.node_tests import is_random

_GENERATORS = defaultdict(list)


@dataclass(frozen=True)
class Sample:
    kind: str
    inputs: list
    """Arrays, or None for an absent input."""
    attributes: dict = field(default_factory=dict)
    opset: int = 22
    to_opset: int | None = None
    """The opset to rewrite it in, for a rule that serves only an old one."""
    domain: str = ""
    outputs: int | tuple = 1
    """How many, or for each whether it exists."""
    constants: tuple = ()
    """Positions of the inputs that are initializers."""
    expands: dict = field(default_factory=dict)
    """By position, the shape to which an Expand takes an input first."""
    expected: list | None = None
    formula: Callable | None = None
    """From the inputs in float64 to the outputs. Without this or `expected`, the runtimes give the results."""
    rtol: float = 1e-4
    atol: float = 1e-6
    is_dynamic: bool = False
    declared: tuple | None = None
    """The shape that the model states for its first output, whose type is that of the first input."""
    label: str = ""

    def model(self):
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        wanted = [True] * self.outputs if isinstance(self.outputs, int) else self.outputs
        results = [f"y{index}" if is_wanted else "" for index, is_wanted in enumerate(wanted)]
        expands = [helper.make_node("Expand", [f"x{i}", f"shape{i}"], [f"wide{i}"]) for i in self.expands]
        names = [f"wide{index}" if index in self.expands else name for index, name in enumerate(names)]
        node = helper.make_node(self.kind, names, results, "sampled", domain=self.domain, **self.attributes)
        inputs = [declare(n, x.dtype, [None] * x.ndim if self.is_dynamic else x.shape) for n, x in self.feeds().items()]
        constants = {f"x{index}": self.inputs[index] for index in self.constants}
        constants |= {f"shape{index}": ints(*shape) for index, shape in self.expands.items()}
        outputs = [onnx.ValueInfoProto(name=name) for name in results if name]
        if self.declared:
            outputs[0] = declare(outputs[0].name, self.inputs[0].dtype, self.declared)
        model = model_of([*expands, node], inputs, outputs, 22 if self.domain else self.opset, constants)
        if self.domain:
            model.opset_import.append(helper.make_opsetid(self.domain, self.opset if "ai.onnx" in self.domain else 1))
        return model

    def feeds(self):
        return {f"x{i}": np.asarray(x) for i, x in enumerate(self.inputs) if x is not None and i not in self.constants}

    def __str__(self):
        shapes = [None if x is None else f"{x.dtype}{[*x.shape]}" for x in self.inputs]
        return f"{self.label} {self.kind}-{self.opset} {shapes} {self.attributes} constants={self.constants}"


def sampler(*kinds):
    """Register a generator of samples, which is given the operator's name and a seeded random generator."""

    def register(generate):
        for kind in kinds:
            _GENERATORS[kind].append(generate)
        return generate

    return register


def normal(random, *shape, dtype="f4"):
    return np.asarray(random.normal(0, 1, shape)).astype(dtype)


def ints(*values):
    return np.array(values, "i8")


def floats(*values):
    return np.array(values, "f4")


def codes(random, *shape, dtype="u1"):
    limits = np.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def scales(random, *shape, around=0.05):
    return np.asarray(random.uniform(around / 2, around, shape), "f4")


def microsoft(kind, inputs, attributes=None, **options):
    return Sample(kind, inputs, attributes or {}, domain="com.microsoft", **{"atol": 1e-5} | options)


def same_as(sample, inputs=None):
    """The sample, or its node on other inputs, expecting what onnxruntime gives for the sample."""
    model = sample.model()
    for output in model.graph.output[3:]:  # onnxruntime cannot infer the type of attention's scores
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return replace(sample, inputs=inputs or sample.inputs, expected=run_onnxruntime(model, sample.feeds()))


def samples_of(kind):
    """Ours, then ONNX's node tests."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    ours = [sample for generate in _GENERATORS[kind] for sample in generate(kind, np.random.default_rng(0))]
    return [*ours, *map(_sample_of_case, _cases_by_kind()[kind])]


@functools.cache
def _cases_by_kind():
    cases = defaultdict(list)
    for case in onnx_cases().values():
        graph = case.model.graph
        is_plain = all(info.type.HasField("tensor_type") for info in (*graph.input, *graph.output))
        # The small_loss cases need a tolerance of their own, and have it in test_loss_onnx_suite.py.
        # The dft_inverse cases expect a float32 FFT's rounding errors in place of zeros; signal.py has them exactly.
        is_special = "small_loss" in case.name or "dft_inverse" in case.name
        if len(graph.node) == 1 and is_plain and not graph.initializer and not is_special and not is_random(case):
            cases[graph.node[0].op_type].append(case)
    return cases


def _sample_of_case(case):
    (node,), (feeds, expected) = case.model.graph.node, data_of(case)
    return Sample(
        node.op_type,
        [feeds[name] if name else None for name in node.input],
        {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
        opset=next(entry.version for entry in case.model.opset_import if entry.domain == node.domain),
        domain=node.domain,
        outputs=tuple(map(bool, node.output)),
        expected=expected,
        rtol=case.rtol,
        atol=case.atol,
        label=case.name,
    )
