"""Models as text. Each text is read back and compared with its model, so that it keeps everything or is refused."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
from google.protobuf import json_format
from onnx import TensorProto, numpy_helper, serialization

from onnx_prism.io import amendments
from onnx_prism.io.importer import import_model
from onnx_prism.io.model import Model, graphs_in, nodes_in
from onnx_prism.io.model_files import MLIR, ONNX_TEXT, Source
from prism_passes.dialect import text
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, Refusal, first_line
from prism_passes.transforms.standardize import prepare_for_text

_COMMENT_OPENERS = {MLIR: "//", ONNX_TEXT: "#"}
_DESCRIPTIVE_FIELDS = {
    *("doc_string", "metadata_props", "name", "type", "value_info", "quantization_annotation"),
    *("training_info", "configuration", "device_configurations", "producer_name", "producer_version"),
}
"""All that a reader of ONNX's text may miss by skipping the comments."""
_PACKED_IN_BYTES = TensorProto.INT2, TensorProto.UINT2, TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1
_UNPRINTED = (
    *(*_PACKED_IN_BYTES, TensorProto.FLOAT6E2M3, TensorProto.FLOAT6E3M2),
    *(TensorProto.COMPLEX64, TensorProto.COMPLEX128),
)
"""ONNX's printer leaves out the data of these types, though its parser reads them."""


def print_model(model: Model, file_format: str, output: str) -> str:
    with _explaining_loss(output):
        if file_format == MLIR:
            program = import_model(model, freeze_defaults=True)
            prepare_for_text(program)
            printed = text.print_program(program, text.Style(has_names=True))
        elif file_format == ONNX_TEXT:
            printed = _onnx_text(model)
        else:
            printed = serialization.registry.get(file_format).serialize_proto(model.proto).decode()
    return completed(printed, model, file_format, output)


def completed(printed: str, model: Model, file_format: str, output: str) -> str:
    """The text of a model, with comments that hold the rest of it."""
    with _explaining_loss(output):
        wanted = model
        if file_format == MLIR and model.external_tensors():
            wanted = model.copy()
            wanted.embed_external_data()
        try:
            read = Source.of_bytes(printed.encode(), output, file_format).model().proto
        except ModelError as error:
            raise Refusal(f"it would not read back ({error.diagnostics[0].message})") from None
        if opener := _COMMENT_OPENERS.get(file_format):
            missing = amendments.between(read, wanted.proto)
            kept = [each for each in missing if file_format == MLIR or each.path[-1] in _DESCRIPTIVE_FIELDS]
            comments = amendments.as_comments(kept, opener)
            amendments.apply(comments, read, output)
            printed = f"{printed.rstrip()}\n{comments}"
        if lost := next(amendments.between(read, wanted.proto), None):
            raise Refusal(f"its format cannot hold {lost}")
    return printed


@contextmanager
def _explaining_loss(output: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, UnicodeError, json_format.Error) as error:
        raise ModelError.about(output, f"cannot be written: {first_line(error)}; write .onnx instead") from None


def _onnx_text(model: Model) -> str:
    sparse = [each for node in nodes_in(model.proto) for each in node.attribute if each.HasField("sparse_tensor")]
    if sparse or any(graph.sparse_initializer for graph in graphs_in(model.proto)):
        raise Refusal("ONNX's text syntax has no sparse tensors")
    copy, key, listings = model.copy(), secrets.token_hex(), list[str]()
    for tensor in copy.tensors():
        if tensor.data_type in _UNPRINTED and tensor.data_location != TensorProto.EXTERNAL:
            listings.append(",".join(map(str, _stored_numbers(model.array(tensor), tensor.data_type).tolist())))
            tensor.data_location = TensorProto.EXTERNAL  # the printer then writes a place that we can find
            del tensor.external_data[:]
            tensor.external_data.add(key=key, value=str(len(listings) - 1))
    printed = onnx.printer.to_text(copy.proto)
    return re.sub(rf'\["{key}": "(\d+)"\]', lambda place: f"{{{listings[int(place[1])]}}}", printed)


def _stored_numbers(array: Array, data_type: int) -> Array:
    """As a TensorProto lists them, where it has no raw data."""
    if data_type in _PACKED_IN_BYTES:
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return array.ravel().view(array.real.dtype if array.dtype.kind == "c" else np.uint8)
