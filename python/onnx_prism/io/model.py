"""An ONNX model, with the weights that it keeps in other files."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from prism_passes.dialect import operators, types
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, Refusal, first_line
from prism_passes.reading import impostor

DATA_FIELDS = "raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"
_SMALLEST_MAPPED_BYTES = 2**20  # each map keeps a file open
CHUNK_BYTES = 2**19
_BITS_OF_PACKED_TYPES: dict[int, int] = {
    **dict.fromkeys((TensorProto.INT2, TensorProto.UINT2), 2),
    **dict.fromkeys((TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1), 4),
    **dict.fromkeys((TensorProto.FLOAT6E2M3, TensorProto.FLOAT6E3M2), 6),
}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _with_inner_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node) if node.attribute else ():
            yield from _with_inner_nodes(graph.node)


def nodes_in(model: ModelProto) -> Iterator[NodeProto]:
    yield from _with_inner_nodes(model.graph.node)
    for function in model.functions:
        yield from _with_inner_nodes(function.node)


def graphs_in(model: ModelProto) -> Iterator[GraphProto]:
    yield model.graph
    yield from (graph for node in nodes_in(model) for graph in subgraphs(node))
    for training in model.training_info:
        yield from (training.initialization, training.algorithm)


def _missing_imports(model: ModelProto) -> Iterator[tuple[ModelProto | FunctionProto, str, int]]:
    owners: list[tuple[ModelProto | FunctionProto, Iterable[NodeProto]]] = [(model, nodes_in(model))]
    owners += [(function, _with_inner_nodes(function.node)) for function in model.functions]
    versions = {
        operators.canonical_domain(x.domain): x.version for owner, _ in owners[::-1] for x in owner.opset_import
    }
    for owner, nodes in owners if model.opset_import else ():
        nodes = list(nodes)
        used = {operators.canonical_domain(domain) for domain in {node.domain for node in nodes}}
        missing = used - {operators.canonical_domain(entry.domain) for entry in owner.opset_import}
        for domain in sorted(each for each in missing if isinstance(each, str)):
            kinds = {node.op_type for node in nodes if operators.canonical_domain(node.domain) == domain}
            newest = (schema.since_version for kind in kinds for schema in operators.history(kind, domain))
            yield owner, domain, versions.setdefault(domain, max(newest, default=1))


def byte_count(tensor: TensorProto) -> int:
    """Of its raw data."""
    if types.spell_element(tensor.data_type) is None:
        return 0
    bits = _BITS_OF_PACKED_TYPES.get(tensor.data_type) or 8 * types.dtype_of(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    for name in (*DATA_FIELDS, "external_data"):
        tensor.ClearField(name)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


@dataclass(frozen=True)
class Extent:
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
    _data_files: dict[str, tuple[Path, int]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def copy(self) -> "Model":
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return Model(proto, self.file, self.folder)

    def with_every_import(self) -> "Model":
        """onnxruntime takes a domain that is used and not imported to be of its newest version."""
        if not any(_missing_imports(self.proto)):
            return self
        model = self.copy()
        for owner, domain, version in list(_missing_imports(model.proto)):
            owner.opset_import.add(domain=domain, version=version)
        return model

    def data_files(self) -> set[Path]:
        return {self.extent(tensor).path for tensor in self.external_tensors() if self.is_at_hand(tensor)}

    def input_types(self) -> dict[str, types.TensorType]:
        """Of those that are tensors."""
        return {info.name: tensor for info in self.proto.graph.input if (tensor := types.tensor_type_of(info.type))}

    def tensors(self) -> list[TensorProto]:
        return [*self.proto.graph.initializer, *self.inner_tensors()]

    def inner_tensors(self) -> list[TensorProto]:
        """All but the initializers of the main graph."""
        graphs = list(graphs_in(self.proto))
        attributes = [each for node in nodes_in(self.proto) for each in node.attribute]
        attributes += [each for function in self.proto.functions for each in function.attribute_proto]
        sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
        sparse += [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
        return [
            *(tensor for graph in graphs[1:] for tensor in graph.initializer),
            *(tensor for each in attributes for tensor in ([each.t] if each.HasField("t") else each.tensors)),
            *(part for tensor in sparse for part in (tensor.values, tensor.indices)),
        ]

    def external_tensors(self) -> list[TensorProto]:
        return [tensor for tensor in self.tensors() if tensor.data_location == TensorProto.EXTERNAL]

    def is_at_hand(self, tensor: TensorProto) -> bool:
        """False for external data that was not loaded with a ModelProto."""
        return self.folder is not None or tensor.data_location != TensorProto.EXTERNAL

    def is_in_place(self, tensor: TensorProto) -> bool:
        """Whether it was left in the model's own file."""
        return tensor.data_location == TensorProto.EXTERNAL and any(
            (entry.key, entry.value) == ("location", os.path.basename(self.file)) for entry in tensor.external_data
        )

    def check_data(self, tensor: TensorProto) -> None:
        """That it is all there, without reading any file."""
        if tensor.data_location == TensorProto.EXTERNAL:
            if self.folder is not None:
                self.extent(tensor)
        elif not tensor.HasField("raw_data") or len(tensor.raw_data) != byte_count(tensor):
            self.array(tensor)

    def array(self, tensor: TensorProto) -> Array:
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            raw = self._raw_data(tensor)
            dtype = types.dtype_of(tensor.data_type)
            if dtype.isbuiltin == 1 or dtype == types.BFLOAT16:
                return raw.view(dtype).reshape(tensor.dims)
            packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
            return numpy_helper.to_array(packed)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"the data of tensor '{tensor.name}' does not fit its type and shape: {first_line(error)}"
            raise ModelError.about(self.file, problem) from None

    def embed_external_data(self) -> None:
        self.embed(self.external_tensors())

    def embed(self, tensors: Iterable[TensorProto]) -> None:
        for tensor in tensors:
            tensor.raw_data = self._raw_data(tensor).tobytes()
            tensor.ClearField("data_location")
            del tensor.external_data[:]

    def chunks(self, extent: Extent) -> Iterator[bytes]:
        with extent.path.open("rb") as file:
            file.seek(extent.offset)
            for start in range(0, extent.length, CHUNK_BYTES):
                wanted = min(CHUNK_BYTES, extent.length - start)
                if len(chunk := file.read(wanted)) != wanted:
                    raise ModelError.about(self.file, f"{extent.path} changed while it was read; try again")
                yield chunk

    def _raw_data(self, tensor: TensorProto) -> Array:
        extent = self.extent(tensor)
        if extent.length == 0:
            return np.empty(0, np.uint8)
        if extent.length < _SMALLEST_MAPPED_BYTES:
            return np.fromfile(extent.path, np.uint8, extent.length, offset=extent.offset)
        return np.asarray(np.memmap(extent.path, np.uint8, "c", extent.offset, extent.length))

    def extent(self, tensor: TensorProto) -> Extent:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, needed = fields.get("location", ""), byte_count(tensor)
        try:
            if location not in self._data_files:
                self._data_files[location] = self._find(location)
            path, available = self._data_files[location]
            if not all(re.fullmatch("[0-9]{1,19}", str(fields.get(key, 0))) for key in ("offset", "length")):
                raise Refusal("at an offset or length that is not a number")
            offset, length = int(fields.get("offset", 0)), int(fields.get("length", 0)) or needed
            if length < needed:
                raise Refusal(f"as {length} bytes, but its type and shape need {needed}; export the model again")
            if offset + length > available:
                raise Refusal(f"which is too short at {available} bytes; {_remedy_for_short_file(path)}")
        except Refusal as problem:
            raise ModelError.about(self.file, f"tensor '{tensor.name}' is stored in '{location}', {problem}") from None
        return Extent(path, offset, needed)

    def _find(self, location: str) -> tuple[Path, int]:
        """The real path and the size of a data file."""
        if self.folder is None:
            raise Refusal("which cannot be found from a ModelProto; pass the model's path, or load it with its data")
        if not isinstance(location, str) or "\0" in location:
            raise Refusal("which is not the name of a file; get the model again")
        relative = Path(os.path.normpath(location))
        path = Path(os.path.realpath(self.folder / relative))
        if relative.is_absolute() or ".." in relative.parts or not any(map(path.is_relative_to, self._homes)):
            raise Refusal("which is outside the model's folder; move the data beside the model")
        if not os.path.isfile(path):
            raise Refusal("which is missing; copy that file beside the model")
        if not os.access(path, os.R_OK):
            raise Refusal("which you may not read; change its permissions")
        return path, path.stat().st_size

    @cached_property
    def _homes(self) -> list[Path]:
        """Where links may lead: into the model's folder, and to the blobs of a Hugging Face cache that holds it."""
        assert self.folder is not None
        folder = self.folder.resolve()
        repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
        blobs = [root / "blobs" for repository in repositories for root in (repository, repository.parent)]
        return [folder, (folder / Path(self.file).name).resolve().parent, *blobs]


def _remedy_for_short_file(path: Path) -> str:
    with path.open("rb") as file:
        return impostor(file.read(1024)) or "copy or download that file again"
