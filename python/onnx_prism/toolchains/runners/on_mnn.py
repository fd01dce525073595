"""MNN's converter and its CPU backend."""

import os
import tempfile
from typing import Any

import _tools  # the converter itself: the script around it runs pip, and reports to a server
import MNN
import numpy as np

PRECISION = "float32"


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    with tempfile.TemporaryDirectory() as folder:
        converted = os.path.join(folder, "model.mnn")
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", model, "--MNNModel", converted])
        if not os.path.exists(converted):
            raise RuntimeError("the converter wrote no model")
        module = MNN.nn.load_module_from_file(converted, list(feeds), outputs)
        results = module.forward([_variable(array) for array in feeds.values()])
    plain = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
    return [np.array(result.read()).reshape(result.shape) for result in plain], True


def _variable(array: Any) -> Any:
    """MNN holds integers and booleans as int32."""
    dtype, code = (np.float32, MNN.expr.float) if array.dtype.kind == "f" else (np.int32, MNN.expr.int)
    return MNN.expr.const(array.astype(dtype).ravel().tolist(), list(array.shape), MNN.expr.NCHW, code)
