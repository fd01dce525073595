"""Keeping IREE from cutting short a reduction whose terms are all the same, as in the sum of a tensor of ones.

Once such a term has folded to a scalar, the vectoriser takes it once for each vector, and not once for each element.
"""

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg


def tie_terms_to_their_loops(module: ir.Operation) -> None:
    """Edits IREE's `flow` stage, by which the folding is done."""
    generics: list[ir.Operation] = []

    def collect(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "linalg.generic":
            generics.append(operation)
        return ir.WalkResult.ADVANCE

    module.walk(collect)
    for generic in generics:
        if any("reduction" in str(kind) for kind in generic.attributes["iterator_types"]):
            _tie(generic)


def _tie(generic: ir.Operation) -> None:
    body = generic.regions[0].blocks[0]
    arguments = list(body.arguments)
    varying, accumulators = set(arguments), set(arguments[-len(generic.results) :])
    *operations, end = [each.operation for each in body.operations]
    for operation in operations:
        operands = list(operation.operands)
        is_last_step = not set(end.operands).isdisjoint(operation.results)
        if is_last_step and len(operands) == 2 and not accumulators.isdisjoint(operands):
            for index, operand in enumerate(operands):
                if operand not in varying:
                    _define_first_operand(generic)
                    operation.operands[index] = _seemingly_read(operand, arguments[0], operation)
        if operation.name == "linalg.index" or not varying.isdisjoint(operands):
            varying.update(operation.results)


def _define_first_operand(generic: ir.Operation) -> None:
    """It may be there only to give the loops their lengths, and hold nothing that can be read."""
    first = generic.operands[0]
    if isinstance(first, ir.OpResult) and first.owner.name == "tensor.empty":
        with ir.InsertionPoint(generic), generic.location:
            generic.operands[0] = linalg.fill(_zero(first.type.element_type), outs=[first])


def _zero(element: ir.Type) -> ir.Value:
    return arith.constant(element, 0.0 if isinstance(element, ir.FloatType) else 0)


def _seemingly_read(term: ir.Value, element: ir.Value, reader: ir.Operation) -> ir.Value:
    """The term, by way of a test of the element that never holds: no square has the bit for 2 set."""
    with ir.InsertionPoint(reader), reader.location:
        bits = ir.IntegerType.get_signless(element.type.width)
        number = element if element.type == bits else arith.bitcast(bits, element)
        if bits.width < 8:
            number = arith.extui(ir.IntegerType.get_signless(8), number)
        two = arith.constant(number.type, 2)
        never = arith.cmpi(arith.CmpIPredicate.eq, arith.andi(arith.muli(number, number), two), two)
        return arith.select(never, _zero(term.type), term)
