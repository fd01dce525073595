"""The dialect's verifier, driven by `onnx.defs` and by what the standard demands only in prose."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from google.protobuf.message import DecodeError
from onnx import AttributeProto
from onnx.defs import OpSchema

from prism_passes import limits
from prism_passes.dialect import operators, types
from prism_passes.dialect.program import NO_VALUE, Function, Graph, Node, Program, Value, place_of
from prism_passes.errors import Diagnostic, ModelError, Refusal, first_line, suggestion

MALFORMED = (AttributeError, DecodeError, KeyError, RuntimeError, TypeError, ValueError)
"""What the bindings raise on an attribute of the wrong kind, or a name that is not UTF-8."""
_OPTION = OpSchema.FormalParameterOption


def verify(program: Program) -> None:
    """Raise one error that lists every faulty node."""
    check_size(program)
    sound: set[Hashable] = set()
    if diagnostics := [found for each in program.functions for found in _check_graph(each.body, set(), sound)]:
        raise ModelError(*diagnostics)


def verify_types(nodes: Iterable[Node]) -> None:
    """Of nodes that were verified before their types were inferred."""
    sound: set[Hashable] = set()
    if diagnostics := [node.diagnostic(problem) for node in nodes if (problem := _own_problem(node, sound))]:
        raise ModelError(*diagnostics)


def _check_graph(graph: Graph, defined: set[Value], sound: set[Hashable]) -> Iterator[Diagnostic]:
    """`sound` holds the signatures of the nodes that have passed."""
    defined.update(graph.arguments)
    for argument in graph.arguments:
        for fault in _type_problems(graph.program.spelling(argument)):
            yield Diagnostic(place_of(graph.block.owner.location, graph.program.file), fault)
    for node in graph.nodes(structural=True):
        try:
            # MLIR checks no dominance inside the regions of unregistered operations.
            is_dominated = defined.issuperset(node.operands)
            problem = _own_problem(node, sound) if is_dominated else "uses a value before its definition"
        except Refusal as refusal:
            problem = str(refusal)
        except MALFORMED as error:
            yield Diagnostic(node.place, f"a name or an attribute is malformed: {first_line(error)}")
            continue
        if problem:
            yield node.diagnostic(problem)
        for region in node.regions.values() if node.region_count else ():
            yield from _check_graph(region, defined, sound)
        defined.update(node.results)


def _own_problem(node: Node, sound: set[Hashable]) -> str | None:
    if node.is_structural or node.region_count:
        return next(_problems(node), None)
    if (signature := node.signature) not in sound:
        if problem := next(_problems(node), None):
            return problem
        sound.add(signature)
    return None


def _problems(node: Node) -> Iterator[str]:
    program, operator = node.program, node.operator
    if node.is_structural:
        yield from _structural_problems(node)
        return
    if not node.dialect_name.startswith(("onnx.", f"{operators.KERNELS}.")):
        yield "is not in the onnx dialect"
    for result in node.results:
        yield from _type_problems(program.spelling(result))
    if len(node.regions) != node.region_count or any(not body.terminator for body in node.regions.values()):
        yield "has a region that is not one of its subgraphs, as a single block that ends in onnx.Yield"
    attributes = node.attributes
    if node.dialect_name == operators.CUSTOM and operator.schema is None:
        if not operator.kind:
            yield "needs the attribute 'function_name'"
    elif node.dialect_name in operators.EXTRAS or operator.domain == operators.KERNELS:
        return
    elif operator.schema is not None:
        if not node.is_a("Constant"):  # it also stands for initializers, which may have any type
            yield from type_problems(operator.schema, _spellings(node, node.inputs), _spellings(node, node.outputs))
        yield from _attribute_problems(node, attributes)
        yield from prose_problems(node)
    elif versions := operators.history(operator.kind, operator.domain):
        yield f"needs opset {versions[0].since_version} or newer, but the model has {operator.opset}"
    else:
        yield f"is not an ONNX operator{suggestion(operator.kind, operators.standard_domains())}"


def _structural_problems(node: Node) -> Iterator[str]:
    spellings = list(map(node.program.spelling, node.results))
    if node.dialect_name == NO_VALUE:
        if node.operands or spellings != [types.NONE] or node.region_count:
            yield "must have no operands, and one result of type none"
    elif spellings or node.region_count or Graph(node.program, node.operation.block).terminator is not node:
        yield "must come last in its block, and have no results"


def _type_problems(spelling: str) -> Iterator[str]:
    if spelling == types.NONE or types.read_tensor(spelling):
        return
    if spelling.count("<") > limits.DEEPEST_TYPE:
        yield f"a type nests deeper than the limit of {limits.DEEPEST_TYPE}"
    elif types.read(types.without_layout(spelling)) is None:
        yield f"{first_line(spelling)} is not an ONNX type"


def _spellings(node: Node, values: Sequence[Value | None]) -> list[str | None]:
    return [None if value is None else node.program.spelling(value) for value in values]


def type_problems(
    schema: OpSchema, inputs: Sequence[str | None], outputs: Sequence[str | None], *, lists_types: bool = True
) -> Iterator[str]:
    bound: dict[str, tuple[str, str]] = {}
    for role, given, parameters, least, most in (
        ("input", inputs, schema.inputs, schema.min_input, schema.max_input),
        ("output", outputs, schema.outputs, schema.min_output, schema.max_output),
    ):
        if len(given) > most:
            yield f"takes at most {most} {role}s, but has {len(given)}"
        for index in range(max(len(given), least)):
            parameter = parameters[min(index, len(parameters) - 1)]
            spelling = given[index] if index < len(given) else None
            if spelling is None:
                is_optional = parameter.option == _OPTION.Optional
                if parameter.option == _OPTION.Single or (index >= len(given) and not is_optional):
                    yield f"lacks its {role} '{parameter.name}'"
            elif actual := types.schema_name(spelling):
                if actual not in parameter.types:
                    allowed = f"but must be one of {', '.join(sorted(parameter.types))}"
                    allowed = allowed if lists_types else "which it does not take"
                    yield f"{role} '{parameter.name}' is {actual}, {allowed}"
                elif parameter.is_homogeneous:
                    first_name, first = bound.setdefault(parameter.type_str, (parameter.name, actual))
                    if first != actual:
                        yield f"{role} '{parameter.name}' is {actual}, but '{first_name}' is {first}; they must agree"


def _attribute_problems(node: Node, attributes: Mapping[str, AttributeProto]) -> Iterator[str]:
    schemas = node.operator.attribute_schemas
    for name, proto in attributes.items():
        if name not in schemas:
            if not name.startswith("__"):  # the standard leaves these to tools
                yield f"has no attribute '{name}' in opset {node.operator.opset}{suggestion(name, schemas)}"
        elif proto.type != (kind := operators.kind_of(schemas[name])):
            expected, actual = map(AttributeProto.AttributeType.Name, (kind, proto.type))
            yield f"attribute '{name}' must be {expected}, not {actual}"
    for name, schema in schemas.items():
        if schema.required and name not in attributes and name not in node.regions and node.weight is None:
            yield f"needs the attribute '{name}'"


def check_size(program: Program) -> None:
    library = program.library()
    sizes, depths = Counter[Function](), Counter[Function]()
    calls: dict[Function, list[tuple[Node, Function]]] = {function: [] for function in program.functions}

    def visit(function: Function, graph: Graph, depth: int) -> None:
        for node in graph.nodes():
            sizes[function] += 1
            if callee := library.callee(node):
                calls[function].append((node, callee))
            for region in node.regions.values():
                if depth == limits.DEEPEST_SUBGRAPH:
                    raise ModelError(node.diagnostic(f"subgraphs nest deeper than the limit of {depth}"))
                visit(function, region, depth + 1)

    for function in program.functions:
        visit(function, function.body, 0)
    try:
        order = list(TopologicalSorter({f: [callee for _, callee in made] for f, made in calls.items()}).static_order())
    except CycleError as error:
        callee, caller = error.args[1][:2]
        node = next(node for node, called in calls[caller] if called is callee)
        raise ModelError(node.diagnostic("this function calls itself, which ONNX does not allow")) from None
    for function in order:
        for node, callee in calls[function]:
            sizes[function] += sizes[callee]
            depths[function] = max(depths[function], depths[callee] + 1)
            if depths[function] > limits.DEEPEST_CALL:
                raise ModelError(node.diagnostic(f"calls nest deeper than the limit of {limits.DEEPEST_CALL}"))
        if sizes[function] > limits.MOST_NODES:
            written_out = ", with its functions written out," if calls[function] else ""
            problem = f"it has{written_out} more nodes than the limit of {limits.MOST_NODES:,}; split the model"
            raise ModelError.about(program.file, problem)


# By attribute, or by operator and attribute: the words that any opset allows.
_CHOICES = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "DepthToSpace.mode": "DCR CRD",
    "Gelu.approximate": "none tanh",
    "BitShift.direction": "LEFT RIGHT",
    "GridSample.mode": "linear nearest cubic bilinear bicubic",
    "GridSample.padding_mode": "zeros border reflection",
    "Pad.mode": "constant reflect edge wrap",
    "Resize.mode": "nearest linear cubic",
    "Resize.nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "Resize.keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "Resize.coordinate_transformation_mode": "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners "
    "asymmetric tf_half_pixel_for_nn tf_crop_and_resize",
    "RoiAlign.mode": "avg max",
    "RoiAlign.coordinate_transformation_mode": "half_pixel output_half_pixel",
    **{f"{kind}.direction": "forward reverse bidirectional" for kind in ("GRU", "LSTM", "RNN")},
    **{f"Scatter{kind}.reduction": "none add mul max min mean" for kind in ("Elements", "ND")},
    **{f"{kind}Loss.reduction": "none sum mean" for kind in ("NegativeLogLikelihood", "SoftmaxCrossEntropy")},
}
_WITH_AN_AXIS_OF_THE_FIRST_INPUT = {
    *("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "Hardmax", "LayerNormalization", "LogSoftmax"),
    *("LpNormalization", "RMSNormalization", "ScatterElements", "Softmax", "Split", "TopK"),
}


def prose_problems(node: Node) -> Iterator[str]:
    kind = str(node.operator)
    for name in node.attributes:
        choices = _CHOICES.get(f"{kind}.{name}", _CHOICES.get(name, "")).split()
        if choices and (value := node.attribute(name)) not in (None, *choices) and (value or name != "auto_pad"):
            yield f"{name} is '{value}', but must be {', '.join(map(repr, choices[:-1]))} or '{choices[-1]}'"
    if kind in _WITH_AN_AXIS_OF_THE_FIRST_INPUT and "axis" in node.attributes and node.operator.opset >= 11:
        axis, shape = node.attribute("axis"), _shape(node, 0)
        if axis is not None and shape is not None and not -len(shape) <= axis < len(shape):
            yield f"axis is {axis}, but its input has rank {len(shape)}"
    if constraint := _CONSTRAINTS.get(kind):
        yield from constraint(node)


def _branches(node: Node) -> Iterator[str]:
    for name, branch in node.regions.items():
        if branch.arguments or len(branch.results) != len(node.results):
            yield f"its {name} must take nothing and yield its {len(node.results)} results"


def _loop(node: Node) -> Iterator[str]:
    carried = max(len(node.operands) - 2, 0)
    for body in node.regions.values():
        if len(body.arguments) != 2 + carried or len(body.results) <= carried:
            yield f"its body must take {2 + carried} values, and yield a condition and the {carried} that it carries"


def _loss(node: Node) -> Iterator[str]:
    scores, labels, weights = (_shape(node, index) for index in range(3))
    if scores is not None and len(scores) < 2:
        yield f"the scores have shape {_show(scores)}, but need a batch axis and a class axis"
    elif scores is not None:
        if not _may_equal(labels, expected := scores[:1] + scores[2:]):
            yield f"the labels have shape {_show(labels)}, but scores of {_show(scores)} need {_show(expected)}"
        if not _may_equal(weights, scores[1:2]):
            yield f"the weights have shape {_show(weights)}, but need one per class: {_show(scores[1:2])}"
    elif not _may_equal(weights, (None,)):
        yield f"the weights have shape {_show(weights)}, but need one per class"


def _cast(node: Node) -> Iterator[str]:
    if isinstance(to := node.attribute("to"), int) and types.spell_element(to) is None:
        yield f"attribute 'to' is {to}, which is not an element type"


def _constant(node: Node) -> Iterator[str]:
    if len(node.attributes) != 1 and node.weight is None:
        yield "needs exactly one value attribute"
    elif node.constant is not None:
        declared = node.program.tensor_type(node.results[0])
        if declared and (declared.dtype != node.constant.dtype or not _may_equal(declared.shape, node.constant.shape)):
            yield f"holds {node.constant.dtype} {_show(node.constant.shape)}, but its result is {declared}"


_Shape = tuple[int | None, ...] | None


def _shape(node: Node, index: int) -> _Shape:
    return node.program.shape(node.operands[index]) if index < len(node.operands) else None


def _may_equal(first: _Shape, second: _Shape) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(None in (a, b) or a == b for a, b in zip(first, second, strict=True))


def _show(shape: _Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape or ()) + "]"


_CONSTRAINTS: dict[str, Callable[[Node], Iterator[str]]] = {
    "Cast": _cast,
    "Constant": _constant,
    "If": _branches,
    "Loop": _loop,
    "NegativeLogLikelihoodLoss": _loss,
    "SoftmaxCrossEntropyLoss": _loss,
}
