"""An ONNX model, with the weights that it keeps in other files."""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from prism_passes.dialect import types
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, first_line

_PAGE = 4096


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors_of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _tensors_of_nodes(graph.node)


def _tensors_of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from _tensors_of_graph(graph)


@dataclass(frozen=True)
class _Extent:
    path: Path
    offset: int
    length: int


@dataclass(frozen=True)
class Model:
    proto: ModelProto
    file: str
    """What to call the model in messages."""
    folder: Path | None = None
    """Where its external data is, if it came from a file."""

    def external_tensors(self) -> list[TensorProto]:
        in_functions = (tensor for function in self.proto.functions for tensor in _tensors_of_nodes(function.node))
        everything = (*_tensors_of_graph(self.proto.graph), *in_functions)
        return [tensor for tensor in everything if tensor.data_location == TensorProto.EXTERNAL]

    def array(self, tensor: TensorProto) -> Array:
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            raw = self._raw_data(tensor)
            dtype = types.dtype_of(tensor.data_type)
            if dtype.isbuiltin == 1 or dtype == types.BFLOAT16:
                return raw.view(dtype).reshape(tensor.dims)
            return numpy_helper.to_array(
                TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
            )
        except (KeyError, TypeError, ValueError) as error:
            problem = f"the data of tensor '{tensor.name}' does not fit its type and shape: {first_line(error)}"
            raise ModelError.about(self.file, problem) from None

    def embed_external_data(self) -> None:
        for tensor in self.external_tensors():
            tensor.raw_data = self._raw_data(tensor).tobytes()
            tensor.ClearField("data_location")
            del tensor.external_data[:]

    def data_files(self) -> set[Path]:
        return {self._extent(tensor).path for tensor in self.external_tensors()}

    def move_external_data(self, destination: BinaryIO | None, location: str) -> None:
        """Copy the data files one after another, and point the tensors there. With no destination, it has them already.

        A single file is copied byte for byte, so any other model that refers to the destination's old copy stays right.
        """
        starts: dict[Path, int] = {}
        for tensor in self.external_tensors():
            extent = self._extent(tensor)
            if extent.path not in starts and destination is not None:
                destination.write(bytes(-destination.tell() % _PAGE))
                starts[extent.path] = destination.tell()
                with extent.path.open("rb") as source:
                    shutil.copyfileobj(source, destination, 2**24)
            del tensor.external_data[:]
            place = {
                "location": location,
                "offset": starts.get(extent.path, 0) + extent.offset,
                "length": extent.length,
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))

    def _raw_data(self, tensor: TensorProto) -> Array:
        extent = self._extent(tensor)
        if extent.length == 0:
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(extent.path, np.uint8, "c", extent.offset, extent.length))

    def _extent(self, tensor: TensorProto) -> _Extent:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(fields.get("location", ""))

        def error(problem: str) -> ModelError:
            return ModelError.about(self.file, f"tensor '{tensor.name}' is stored in '{location}', {problem}")

        if self.folder is None:
            raise error("which cannot be found from a ModelProto; pass the model's path, or load it with its data")
        path = self.folder / location
        if location.is_absolute() or ".." in location.parts or not self._may_read(path):
            raise error("which is outside the model's folder; move the data beside the model")
        if not path.is_file():
            raise error("which is missing; copy that file beside the model")
        if not all(fields.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise error("at an offset or length that is not a number")
        offset, available = int(fields.get("offset", 0)), path.stat().st_size
        length = int(fields.get("length", _byte_count(tensor) or available - offset))
        if not 0 <= length <= available - offset:
            raise error(f"which is too short at {available} bytes; copy or download that file again")
        return _Extent(path.resolve(), offset, length)

    def _may_read(self, path: Path) -> bool:
        """A link may lead to where the model file itself leads, as in a Hugging Face cache."""
        assert self.folder is not None
        homes = self.folder.resolve(), (self.folder / Path(self.file).name).resolve().parent
        return any(path.resolve().is_relative_to(home) for home in homes)


def _byte_count(tensor: TensorProto) -> int | None:
    """None for the types whose elements may be packed."""
    dtype = types.dtype_of(tensor.data_type) if types.spell_element(tensor.data_type) else None
    is_plain = dtype is not None and (dtype.isbuiltin == 1 or dtype.itemsize > 1)
    return math.prod(tensor.dims) * dtype.itemsize if dtype is not None and is_plain else None
