"""Shape inference: ONNX's own, with data propagation, on a copy of the graph that holds no weights."""

from collections.abc import Hashable

from onnx import shape_inference

from prism_passes.dialect import ceil_mode, types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.graph import Function, Inference
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.inference import INFERENCE_ERRORS, is_misread
from prism_passes.transforms.skeleton import SkeletonWriter, value_infos


def infer_shapes(program: Program, *, strict: bool = False) -> None:
    """Refine the type of every value outside local functions, whose types depend on the call."""
    for function in program.functions:
        if function.defines is None:
            infer_function(function, strict=strict)


def infer_function(function: Function, *, strict: bool = False) -> Inference:
    """With `strict`, a node whose shapes cannot be right is an error; otherwise its types stay as they are."""
    if strict or function.inferred_at != function.program.revision:
        is_complete = not strict and _infer_node_by_node(function)
        function.inference = Inference.COMPLETE if is_complete else _infer_as_a_whole(function, strict)
        function.inferred_at = function.program.revision
    return function.inference


def check_shapes(function: Function) -> None:
    """Refuse a node that cannot take what the model's inputs lead to. Stale declarations and dead branches pass."""
    if infer_function(function) is not Inference.CONFLICTING:
        return
    writer = SkeletonWriter(function.program)
    if error := _fault_without_declarations(writer, function):
        node = writer.culprit(error)
        if node and node in function.body.nodes() and _is_refused(node):
            raise writer.explain(error)


def check_as_runtimes_do(function: Function) -> None:
    """Refuse a function that onnx's inference rejects as it is written."""
    writer = SkeletonWriter(function.program, corrects=False)
    if error := _fault_without_declarations(writer, function):
        raise writer.explain(error)


def _fault_without_declarations(writer: SkeletonWriter, function: Function) -> Exception | None:
    skeleton = writer.model(function)
    del skeleton.graph.value_info[:]
    try:
        shape_inference.infer_shapes(skeleton, check_type=True, strict_mode=True)
    except INFERENCE_ERRORS as error:
        return error
    return None


def _is_refused(node: Node) -> bool:
    """A call knows where onnx's inference is wrong."""
    try:
        call = Call.of_node(node)
    except Refusal:
        return False
    try:
        call.result_types()
    except Refusal:
        return True
    return False


def _infer_node_by_node(function: Function) -> bool:
    """Much faster, as nodes of one signature are inferred once. Gives up at the first node that needs more."""
    program, solved = function.program, dict[Hashable, list[str] | None]()
    constants = dict[Value, Hashable]()
    for node in function.body.nodes():
        if node.dialect_name == "onnx.Constant" and program.tensor_type(node.results[0]):
            constants[node.results[0]] = node.attribute_key
            continue
        key = (node.signature, *map(constants.get, node.operands)) if constants else node.signature
        if (spellings := solved.get(key) or solved.setdefault(key, _plain_result_types(node))) is None:
            return False
        for result, spelling in zip(node.results, spellings, strict=False):
            program.set_type(result, spelling)
    return True


def _plain_result_types(node: Node) -> list[str] | None:
    """None unless they follow from the operands' types and small constants, and agree with what is declared."""
    try:
        call = Call.of_node(node)
        inferred = call.result_types()
    except Refusal:
        return None
    if any(x and x.is_constant and x.contents is None and _may_be_sizes(x.type) for x in call.operands):
        return None
    spellings = []
    for result, found in zip(node.results, inferred, strict=False):
        if (spelling := node.program.spelling(result)) != types.NONE:
            if found is None or found.shape is None or _may_be_sizes(found):
                return None
            declared = found if spelling == types.UNKNOWN else types.read_tensor(spelling)
            if declared is None or (merged := found.merged(declared)) is None:
                return None
            spelling = str(merged)
        spellings.append(spelling)
    return spellings


def _may_be_sizes(tensor: types.TensorType) -> bool:
    """ONNX's inference follows the values in such a tensor from node to node."""
    return tensor.dtype.kind in "iu" and tensor.rank in (0, 1)


def _infer_as_a_whole(function: Function, strict: bool) -> Inference:
    """Exporters copy what onnx's inference says of a pool into the model, so sizes after a miscounted one are void."""
    pools = [x for x in function.body.walk() if ceil_mode.is_miscounted(x.operator) and x.attribute("ceil_mode")]
    if pools and not function.program.has_corrected_sizes:
        _infer_by_onnx(function, strict=False)
    for pool in list(filter(_has_void_sizes, pools)):
        _forget_sizes_after(pool)
    return _infer_by_onnx(function, strict)


def _infer_by_onnx(function: Function, strict: bool) -> Inference:
    program = function.program
    writer = SkeletonWriter(program)
    skeleton = writer.model(function)
    # Data propagation raises even when inference is told not to.
    attempts = [(True, True)] if strict else [(True, True), (False, True), (False, False)]
    for is_strict, follows_values in attempts:
        checks_types = is_strict and not strict
        try:
            inferred = shape_inference.infer_shapes(skeleton, checks_types, is_strict, follows_values)
        except INFERENCE_ERRORS as error:
            failure = writer.explain(error)
            continue
        for info in value_infos(inferred.graph, has_subgraphs=any(node.regions for node in function.body.nodes())):
            if (value := writer.values.get(info.name)) and (spelling := types.spell(info.type)) != types.UNKNOWN:
                program.set_type(value, spelling)
        return Inference.CONSISTENT if is_strict else Inference.CONFLICTING
    raise failure


def _has_void_sizes(pool: Node) -> bool:
    try:
        call = Call.of_node(pool)
        found, declared = call.result_types()[0], pool.program.tensor_type(pool.results[0])
    except Refusal:
        return False
    if not pool.program.has_corrected_sizes:
        return is_misread(call)
    sizes = zip(found.shape or (), declared.shape or (), strict=False) if found and declared else ()
    return any(size is not None and told == size + 1 for size, told in sizes)


def _forget_sizes_after(pool: Node) -> None:
    program, pending, seen = pool.program, list(pool.results), set()
    program.has_corrected_sizes = True
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (old := program.tensor_type(value)) and old.rank:
                program.set_type(value, str(types.TensorType(old.dtype, (None,) * old.rank)))
            pending += [result for user in program.users(value) for result in user.results]


def size_names(function: Function) -> dict[Value, tuple[str, ...]]:
    """A name for each size of each value; sizes with one name are equal at run time.

    The model's own names for its inputs' sizes are not trusted: runtimes do not enforce them.
    """
    writer = SkeletonWriter(function.program)
    skeleton = writer.model(function)
    for info in skeleton.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                dim.dim_param = f"{info.name} {axis}"
    try:
        inferred = shape_inference.infer_shapes(skeleton, data_prop=True)
    except INFERENCE_ERRORS:
        return {}
    return {
        writer.values[info.name]: tuple(
            dim.dim_param or f"{info.name} {axis}" for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        )
        for info in value_infos(inferred.graph)
        if info.name in writer.values
    }
