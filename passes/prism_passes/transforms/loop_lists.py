"""A list that a Loop appends to, as a scripted `for` with `torch.stack` after it exports, becomes a scan output."""

from onnx import helper

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.node import Node
from prism_passes.dialect.types import TensorType
from prism_passes.transforms.canonicalize import erase_with_dead_producers

_FIRST_CARRIED_OPERAND, _FIRST_CARRIED_RESULT = 2, 1  # of a Loop and its body; and of what the body yields


def stack_in_loop(reader: Node) -> bool:
    """Whether the reader's sequence came from such a Loop. It is then the slices of the scan output."""
    program, sequence = reader.program, reader.operands[0]
    loop = program.producer(sequence)
    if loop is None or not loop.is_a("Loop") or (append := _append_to(loop, loop.results.index(sequence))) is None:
        return False
    element = program.tensor_type(append.operands[1])
    if element is None or element.shape is None or not _has_one_shape(element, reader):
        return False
    spelling, builder = program.spelling(sequence), Builder(loop)
    stacked = _with_scan_output(loop, sequence, append, TensorType(element.dtype, (None, *element.shape)), builder)
    slices = builder.add(
        program.operator("SplitToSequence"), [stacked], [spelling], [helper.make_attribute("keepdims", 0)]
    )
    program.replace(sequence, slices.results[0])
    erase_with_dead_producers(loop)
    return True


def _append_to(loop: Node, index: int) -> Node | None:
    """The node that adds one element in each turn, if that is all that happens to a sequence that starts empty."""
    program, body = loop.program, loop.regions["body"]
    if index >= len(loop.operands) - _FIRST_CARRIED_OPERAND:
        return None
    start = program.producer(loop.operands[_FIRST_CARRIED_OPERAND + index])
    after = body.results[_FIRST_CARRIED_RESULT + index]
    append = program.producer(after)
    if start is None or not start.is_a("SequenceEmpty") or append is None or not append.is_a("SequenceInsert"):
        return None
    is_alone = program.users(body.arguments[_FIRST_CARRIED_OPERAND + index]) == [append]
    return append if is_alone and len(append.inputs) == 2 and len(program.users(after)) == 1 else None


def _has_one_shape(element: TensorType, reader: Node) -> bool:
    """A scan output needs that. Joining the elements fails unless they agree on every other axis."""
    if not reader.is_a("ConcatFromSequence"):
        return element.is_static
    return bool(reader.attribute("new_axis")) or element.size(reader.attribute("axis")) is not None


def _with_scan_output(loop: Node, sequence: Value, append: Node, stacked: TensorType, builder: Builder) -> Value:
    """Write a Loop that yields the elements and does not carry the sequence, and move the other results to it."""
    program, body, index = loop.program, loop.regions["body"], loop.results.index(sequence)
    operand_index, result_index = _FIRST_CARRIED_OPERAND + index, _FIRST_CARRIED_RESULT + index
    append.replace_with([append.operands[1]])
    inputs = [x for position, x in enumerate(loop.operands) if position != operand_index]
    arguments = [program.spelling(x) for position, x in enumerate(body.arguments) if position != operand_index]
    kept = [x for x in loop.results if x != sequence]
    result_types = [*map(program.spelling, kept), str(stacked)]
    new = builder.add(loop.operator, inputs, result_types, name=loop.name, regions={"body": arguments})
    inner, given = Builder(new.regions["body"]), new.regions["body"].arguments
    given.insert(operand_index, sequence)  # which nothing reads
    yielded = inline_region(body, given, inner)
    yielded.append(yielded.pop(result_index))
    inner.terminate("onnx.Yield", yielded)
    for old, result in zip(kept, new.results, strict=False):
        program.replace(old, result)
    return new.results[-1]
