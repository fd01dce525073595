"""Models with one small fault, and inputs that show it. Nothing here uses `verify`, which they are to measure."""

import contextlib
import copy

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from support.running import onnxruntime_session

SIBLINGS = [
    family.split()
    for family in (
        *("Add Sub Mul Div", "Max Min", "And Or Xor", "Less LessOrEqual Greater GreaterOrEqual Equal"),
        *("Relu Abs Neg Identity Softplus LeakyRelu Elu Gelu", "Tanh Erf Sigmoid Softsign", "Floor Ceil Round"),
        *("Sqrt Reciprocal Log Exp", "Sin Cos", "Softmax LogSoftmax", "ArgMax ArgMin", "IsNaN IsInf"),
        *("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceProd", "MaxPool AveragePool"),
        *("GlobalAveragePool GlobalMaxPool", "BitwiseAnd BitwiseOr BitwiseXor", "Gather GatherElements"),
    )
]
WORDS = {
    "mode": "constant reflect edge nearest linear bilinear cubic bicubic DCR CRD avg max",
    "reduction": "none sum mean",
    "ScatterElements.reduction": "add mul",
    "ScatterND.reduction": "add mul",
    "approximate": "none tanh",
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "coordinate_transformation_mode": "half_pixel asymmetric align_corners pytorch_half_pixel output_half_pixel",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "padding_mode": "zeros border reflection",
    "direction": "forward reverse LEFT RIGHT",
}
COUNTS = ("axis", "batch_dims", "group", "heads", "ignore_index", "ratio", "size")
NARROWER = {
    TensorProto.FLOAT: [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT32],
    TensorProto.DOUBLE: [TensorProto.FLOAT, TensorProto.FLOAT16],
    TensorProto.INT64: [TensorProto.INT32, TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT],
    TensorProto.INT32: [TensorProto.INT16, TensorProto.UINT8, TensorProto.FLOAT],
    TensorProto.UINT8: [TensorProto.INT8, TensorProto.BOOL],
    TensorProto.INT8: [TensorProto.UINT8, TensorProto.BOOL],
}


def pick(random, items):
    items = list(items)
    if not items:
        raise LookupError
    return items[random.integers(len(items))]


def operators_of(model):
    return [node for node in model.graph.node if node.op_type != "Constant"]


def attribute(model, random):
    versions = {entry.domain: entry.version for entry in model.opset_import}
    choices = []
    for node in operators_of(model):
        known = {}
        if onnx.defs.has(node.op_type, versions[node.domain], node.domain):
            schema = onnx.defs.get_schema(node.op_type, versions[node.domain], node.domain)
            for name, each in schema.attributes.items():
                if each.default_value.type:
                    known[name] = each.default_value
                elif each.type == onnx.defs.OpSchema.AttrType.FLOAT and name != "seed":
                    known[name] = helper.make_attribute(name, 0.2)
        choices += [(node, each) for each in (known | {each.name: each for each in node.attribute}).values()]
    node, old = pick(random, choices)
    value = helper.get_attribute_value(old)
    if old.type == AttributeProto.INT:
        is_flag = value in (0, 1) and not (old.name.endswith(COUNTS) and "_axis" not in old.name)
        value = 1 - value if is_flag else value + pick(random, [-1, 1])
    elif old.type == AttributeProto.FLOAT:
        value = value * pick(random, [0.5, 1.1, 10, 0.01, 100]) if value else 0.1
    elif old.type in (AttributeProto.INTS, AttributeProto.FLOATS):
        value[pick(random, range(len(value)))] += pick(random, [-1, 1])
        value = pick(random, [value, helper.get_attribute_value(old)[::-1]])
    else:
        value = pick(random, WORDS.get(f"{node.op_type}.{old.name}", WORDS[old.name]).split())
    kept = [each for each in node.attribute if each.name != old.name]
    new = [*kept, helper.make_attribute(old.name, value)]
    del node.attribute[:]
    node.attribute.extend(new)
    return f"{old.name} of {node.op_type} '{node.output[0]}' is {value}"


def constant(model, random):
    held = [(node.output[0], each.t) for node in model.graph.node for each in node.attribute if each.HasField("t")]
    name, tensor = pick(random, [*held, *((tensor.name, tensor) for tensor in model.graph.initializer)])
    array = numpy_helper.to_array(tensor).copy()
    where = pick(random, [slice(None), pick(random, range(array.size))])
    edits = {"+ 1": lambda x: x + 1, "- 1": lambda x: x - 1, "* 2": lambda x: x * 2, "* 0": lambda x: x * 0}
    if array.dtype.kind == "f":
        edits |= {"* -1": lambda x: -x, "* 1.02": lambda x: x * 1.02, "* 100": lambda x: x * 100}
    edit = pick(random, edits) if array.dtype.kind in "iuf" else pick(random, [])
    array.reshape(-1)[where] = np.asarray(edits[edit](array.reshape(-1)[where].astype("f8"))).astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return f"'{name}' {[*array.shape]} at {where} {edit}"


def operands(model, random):
    node = pick(random, [node for node in model.graph.node if len(set(node.input)) > 1])
    first, second = random.choice(len(node.input), 2, replace=False)
    node.input[first], node.input[second] = node.input[second], node.input[first]
    return f"operands {first} and {second} of {node.op_type} '{node.output[0]}' are swapped"


def operator(model, random):
    node, family = pick(random, [(x, kin) for x in model.graph.node for kin in SIBLINGS if x.op_type in kin])
    old, node.op_type = node.op_type, pick(random, [kind for kind in family if kind != node.op_type])
    return f"{old} '{node.output[0]}' is {node.op_type}"


def element_type(model, random):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    uses = [(n, i) for n, node in enumerate(graph.node) for i, x in enumerate(node.input) if types.get(x) in NARROWER]
    position, index = pick(random, uses)
    name = model.graph.node[position].input[index]
    narrow = pick(random, NARROWER[types[name]])
    model.graph.node[position].input[index] = "mutant_back"
    model.graph.node.insert(position, helper.make_node("Cast", ["mutant_narrow"], ["mutant_back"], to=types[name]))
    model.graph.node.insert(position, helper.make_node("Cast", [name], ["mutant_narrow"], to=narrow))
    return f"'{name}' passes through {TensorProto.DataType.Name(narrow)}"


def opset(model, random):
    entry = pick(random, [entry for entry in model.opset_import if not entry.domain])
    entry.version = pick(random, {9, 10, 11, 12, 13, 15, 16, 18, 19, 20, 21, 22} - {entry.version})
    return f"the opset is {entry.version}"


MUTATIONS = (attribute, constant, operands, operator, element_type, opset)


def mutant_of(model, mutation, random):
    """A changed copy and what is changed, or None if the model offers nothing of the kind."""
    mutant = copy.deepcopy(model)
    with contextlib.suppress(LookupError), np.errstate(all="ignore"):
        return mutant, mutation(mutant, random)
    return None


def variations(feeds, random, count):
    """Valid inputs, then others like them: shuffled, scaled or drawn anew."""

    def varied(x, scale):
        if x.dtype.kind == "f":
            drawn = pick(random, [x, random.normal(0, 1, x.shape), abs(x), random.normal(0, 3, x.shape).round()])
            return np.asarray(drawn * scale).astype(x.dtype)
        if x.dtype.itemsize == 1 and x.dtype.kind in "iu":
            return np.asarray(random.integers(0, 256, x.shape)).astype(x.dtype)
        return random.permutation(x.ravel()).reshape(x.shape)

    yield feeds
    for _ in range(count):
        scale = pick(random, [1, 1, 1, 0.1, 1e-3, 1e-5, 5, 30, 1e3, 1e5])
        with np.errstate(all="ignore"):
            yield {name: varied(x, pick(random, [scale, scale, 1])) for name, x in feeds.items()}


def gap(expected, actual):
    """The largest difference, in multiples of twenty times the default tolerance. Only finite results count."""
    largest = 0.0
    for before, after in zip(expected, actual, strict=True):
        before, after = np.asarray(before), np.asarray(after)
        if (before.dtype, before.shape) != (after.dtype, after.shape) or before.dtype.kind != "f":
            largest = max(largest, 0.0 if np.array_equal(before, after) and before.dtype == after.dtype else np.inf)
        elif (finite := np.isfinite(before)).any():
            rtol, atol = (4e-2, 2e-3) if before.dtype == np.float16 else (1e-3, 2e-5)
            before, after = before[finite].astype("f8"), after[finite].astype("f8")
            errors = np.nan_to_num(abs(before - after), nan=np.inf)
            largest = max(largest, (errors / (atol + rtol * (abs(before) + np.median(abs(before))))).max())
    return largest


def nudge(x, random):
    return np.asarray(x * (1 + 1e-6 * random.normal(size=x.shape))).astype(x.dtype) if x.dtype.kind == "f" else x


def witnesses(original, rewritten, feeds, random, count=60):
    """Inputs with the original's results, where those are stable and the right rewrite gives them too."""
    first, second, found = onnxruntime_session(original), onnxruntime_session(rewritten), []
    for inputs in variations(feeds, random, count):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            nudged = {name: nudge(x, random) for name, x in inputs.items()}
            expected = first.run(None, inputs)
            if max(gap(expected, first.run(None, nudged)), gap(expected, second.run(None, inputs))) < 0.05:
                found.append((inputs, expected))
    return found


def shows(mutant, known):
    """Whether the mutant runs, and differs on one of the witnesses. One that fails to run is too easy to count."""
    try:
        session = onnxruntime_session(mutant)
        with np.errstate(all="ignore"):
            return any(gap(expected, session.run(None, inputs)) > 1 for inputs, expected in known)
    except Exception:
        return False
