"""onnx-mlir, compiling for this processor. The library that it writes is called through its C interface."""

import ctypes
import math
import os
import shutil
import subprocess
import tempfile
from typing import Any

import numpy as np
from onnx import helper

PRECISION = "float32"
_Pointer, _Integer = ctypes.c_void_p, ctypes.c_int64


def require() -> None:
    if not shutil.which("onnx-mlir"):
        raise ImportError("onnx-mlir is not on the PATH")


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["onnx-mlir", "-O3", "-o", stem := os.path.join(folder, "model"), model], check=True)
        return call_library(ctypes.CDLL(f"{stem}.so"), list(feeds.values())), True


def call_library(library: ctypes.CDLL, inputs: list[Any]) -> list[Any]:
    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(library, name)
        function.restype = result
        return function(*arguments)

    def to_tensor(array: Any) -> Any:
        sizes, code = (_Integer * array.ndim)(*array.shape), helper.np_dtype_to_tensor_dtype(array.dtype)
        return call("omTensorCreate", _Pointer, _Pointer(array.ctypes.data), sizes, _Integer(array.ndim), code)

    def to_array(tensor: Any) -> Any:
        shape = call("omTensorGetShape", ctypes.POINTER(_Integer), tensor)[: call("omTensorGetRank", _Integer, tensor)]
        dtype = helper.tensor_dtype_to_np_dtype(call("omTensorGetDataType", ctypes.c_int, tensor))
        contents = ctypes.string_at(call("omTensorGetDataPtr", _Pointer, tensor), math.prod(shape) * dtype.itemsize)
        return np.frombuffer(contents, dtype).reshape(shape)

    arrays = [np.array(array, order="C") for array in inputs]
    tensors = (_Pointer * len(arrays))(*map(to_tensor, arrays))
    given = _Pointer(call("omTensorListCreate", _Pointer, tensors, _Integer(len(arrays))))
    if not (results := _Pointer(call("run_main_graph", _Pointer, given))):
        raise RuntimeError("the library refused its inputs")
    indices = map(_Integer, range(call("omTensorListGetSize", _Integer, results)))
    return [to_array(_Pointer(call("omTensorListGetOmtByIndex", _Pointer, results, index))) for index in indices]
