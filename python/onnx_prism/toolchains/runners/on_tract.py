"""tract."""

from typing import Any

import tract

PRECISION = "float32"


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    loaded = tract.onnx().load(model)
    arrays = [feeds[loaded.input_name(index)] for index in range(loaded.input_count())]
    return list(map(_array, loaded.into_model().into_runnable().run(arrays))), True


def _array(tensor: Any) -> Any:
    try:
        return tensor.to_numpy()
    except tract.TractError:  # it holds integers that may be sizes in a type of its own
        return tensor.convert_to(tract.DatumType.I64).to_numpy()
