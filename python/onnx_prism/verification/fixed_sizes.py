"""A model whose input sizes were fixed can be compared with its original only at those sizes."""

from onnx_prism.model import Model
from onnx_prism.runtime import Compiled


def fixed_sizes(before: Model, after: Model | Compiled) -> dict[str, list[int]]:
    """The shape of each input that is static only afterwards."""
    old, fixed = before.input_types(), after.input_types() if isinstance(after, Model) else after._input_types()
    return {
        name: [size or 0 for size in new.shape or ()]
        for name, new in fixed.items()
        if name in old and new.is_static and not old[name].is_static and old[name].merged(new)
    }
