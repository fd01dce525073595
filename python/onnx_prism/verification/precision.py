"""A value is only as precise as the arithmetic behind it. Half-precision models often have float32 outputs."""

from typing import Any

import ml_dtypes

from onnx_prism.verification.comparison import coarsest
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.graph import Graph
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOAT32, DType
from prism_passes.rewrite.evaluation import MOVING
from prism_passes.transforms.shape_inference import infer_shapes

# Weights that are only stored in a narrow type, or looked up in it, are the same in every runtime.
EXACT = (*MOVING, "Cast", "CastLike", "Concat", "Identity", "Split", "Where")
_IN_FLOAT32 = ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")
"""The standard defines them so, whatever the type of the result."""


def limits_of(dtype: DType) -> Any:
    """NumPy's `iinfo` or `finfo`, for the narrow types too."""
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype)


def precisions(program: Program) -> dict[str, DType]:
    """For each named value, the least precise float type in which anything behind it is computed."""
    infer_shapes(program)
    found: dict[Value, DType | None] = {}

    def visit(graph: Graph) -> list[DType | None]:
        for node in graph.nodes():
            behind = [found.get(value) for value in node.operands]
            behind += [dtype for region in node.regions.values() for dtype in visit(region)]
            behind += [FLOAT32] * node.is_a(*_IN_FLOAT32)
            is_exact = node.is_a(*EXACT) or not node.operands
            for value in node.results:
                tensor = None if is_exact else program.tensor_type(value)
                found[value] = coarsest([*behind, tensor.dtype if tensor else None])
        return [found.get(value) for value in graph.results]

    outputs = zip(program.main.result_names, visit(program.main.body), strict=True)
    inner = [(program.names[value], dtype) for value, dtype in found.items() if value in program.names]
    return {name: dtype for name, dtype in (*inner, *outputs) if dtype is not None}
