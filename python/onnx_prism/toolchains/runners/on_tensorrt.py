"""TensorRT, on the first GPU. The engine is built for the very shapes of the inputs."""

import math
from typing import Any

import numpy as np
import tensorrt
from cuda.bindings import runtime as cuda

PRECISION = "float32"


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    tensorrt.init_libnvinfer_plugins(logger, "")
    engine = tensorrt.Runtime(logger).deserialize_cuda_engine(_built(model, feeds, logger))
    context, results = engine.create_execution_context(), {name: _Result() for name in outputs}
    arrays = {name: np.array(array, order="C") for name, array in feeds.items()}
    for name, array in arrays.items():
        context.set_input_shape(name, array.shape)
        is_on_host = engine.get_tensor_location(name) == tensorrt.TensorLocation.HOST
        context.set_tensor_address(name, array.ctypes.data if is_on_host else _uploaded(array))
    for name, result in results.items():
        context.set_output_allocator(name, result)
    if not context.execute_async_v3(0):
        raise RuntimeError("the engine does not run")
    _checked(*cuda.cudaDeviceSynchronize())
    return [results[name].array(tensorrt.nptype(engine.get_tensor_dtype(name))) for name in outputs], True


def _built(model: str, feeds: dict[str, Any], logger: Any) -> Any:
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    if not (parser := tensorrt.OnnxParser(network, logger)).parse_from_file(model):
        raise RuntimeError(parser.get_error(0))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(tensorrt.BuilderFlag.TF32)
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[feeds[tensor.name].ravel().tolist()] * 3)
        else:
            profile.set_shape(tensor.name, *[feeds[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError("the engine does not build")
    return engine


class _Result(tensorrt.IOutputAllocator):  # type: ignore[misc]
    """The size of an output may show only when the engine runs. The memory goes with the process."""

    def __init__(self) -> None:
        tensorrt.IOutputAllocator.__init__(self)
        self._address, self._shape = 0, list[int]()

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        self._address = _allocated(size)
        return self._address

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self._shape = list(shape)

    def array(self, dtype: Any) -> Any:
        array, direction = np.empty(self._shape, dtype), cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        if math.prod(self._shape):
            _checked(*cuda.cudaMemcpy(array.ctypes.data, self._address, array.nbytes, direction))
        return array


def _allocated(size: int) -> int:
    status, address = cuda.cudaMalloc(max(size, 1))
    _checked(status)
    return int(address)


def _uploaded(array: Any) -> int:
    address = _allocated(array.nbytes)
    _checked(*cuda.cudaMemcpy(address, array.ctypes.data, array.nbytes, cuda.cudaMemcpyKind.cudaMemcpyHostToDevice))
    return address


def _checked(status: Any) -> None:
    if status != cuda.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA failed with {status}")
