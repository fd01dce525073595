"""The gradient of a weight that is used transposed comes out transposed back, unless its product is turned round."""

from onnx import helper

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.transforms.canonicalize import erase_with_dead_producers


def absorb_transposes(program: Program) -> None:
    """(A B)^T is B^T A^T, which Gemm computes without a copy. Only new nodes are touched."""
    for node in program.main.body.nodes():
        product = program.producer(node.operands[0]) if not node.erased and node.is_a("Transpose") else None
        if product and _can_absorb(product, node):
            flags = {"transA": 1 - product.attribute("transB"), "transB": 1 - product.attribute("transA")}
            attributes = flags | {"alpha": product.attribute("alpha")}
            protos = map(helper.make_attribute, attributes, attributes.values())
            result_types = [program.spelling(node.results[0])]
            turned = Builder(node).add(product.operator, product.inputs[::-1], result_types, protos, name=product.name)
            program.replace(node.results[0], turned.results[0])
            erase_with_dead_producers(node)


def _can_absorb(product: Node, transpose: Node) -> bool:
    program = product.program
    if not product.is_a("Gemm") or product.source is not None or len(product.inputs) != 2:
        return False
    is_of_matrices = all((x := program.tensor_type(value)) and x.rank == 2 for value in product.operands[:2])
    is_swap = transpose.attribute("perm") in (None, [1, 0])
    return is_of_matrices and is_swap and program.users(product.results[0]) == [transpose]
