"""ONNX types and their spelling in the dialect."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt
from onnx import TensorProto, TypeProto, helper

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)

UNKNOWN = "!onnx.Unknown"
NONE = "none"

_ELEMENT_SPELLINGS: dict[int, str] = {
    TensorProto.BOOL: "i1",
    TensorProto.INT2: "i2",
    TensorProto.INT4: "i4",
    TensorProto.INT8: "i8",
    TensorProto.INT16: "i16",
    TensorProto.INT32: "i32",
    TensorProto.INT64: "i64",
    TensorProto.UINT2: "ui2",
    TensorProto.UINT4: "ui4",
    TensorProto.UINT8: "ui8",
    TensorProto.UINT16: "ui16",
    TensorProto.UINT32: "ui32",
    TensorProto.UINT64: "ui64",
    TensorProto.FLOAT4E2M1: "f4E2M1FN",
    TensorProto.FLOAT6E2M3: "f6E2M3FN",
    TensorProto.FLOAT6E3M2: "f6E3M2FN",
    TensorProto.FLOAT8E4M3FN: "f8E4M3FN",
    TensorProto.FLOAT8E4M3FNUZ: "f8E4M3FNUZ",
    TensorProto.FLOAT8E5M2: "f8E5M2",
    TensorProto.FLOAT8E5M2FNUZ: "f8E5M2FNUZ",
    TensorProto.FLOAT8E8M0: "f8E8M0FNU",
    TensorProto.FLOAT16: "f16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.FLOAT: "f32",
    TensorProto.DOUBLE: "f64",
    TensorProto.COMPLEX64: "complex<f32>",
    TensorProto.COMPLEX128: "complex<f64>",
    TensorProto.STRING: "!onnx.String",
}
_ELEMENT_CODES = {spelling: code for code, spelling in _ELEMENT_SPELLINGS.items()}
_TENSOR = re.compile(r"tensor<(?:(?P<unranked>\*)x|(?P<dims>(?:(?:[0-9]{1,19}|\?)x)*))(?P<element>.+)>")
_CONTAINER = re.compile(r"!onnx\.(?P<kind>Seq|Opt|Map|Sparse)<(?:(?P<key>[\w!.]+), ?)?(?P<inner>.+)>")


def dtype_of(code: int) -> DType:
    return helper.tensor_dtype_to_np_dtype(code)


def code_of(dtype: npt.DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def widened(dtype: DType) -> DType:
    """The type to compute in: half precision is only for storage."""
    return FLOAT32 if dtype in HALVES else dtype


def spell_element(code: int) -> str | None:
    return _ELEMENT_SPELLINGS.get(code)


def read_element(spelling: str) -> int | None:
    return _ELEMENT_CODES.get(spelling)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[int | None, ...] | None = None
    """None stands for an unknown rank, or inside the tuple for a size known only at run time."""

    @classmethod
    def of_array(cls, array: Array) -> "TensorType":
        return cls(array.dtype, array.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape is not None and -len(self.shape) <= axis < len(self.shape) else None

    def merged(self, other: "TensorType") -> "TensorType | None":
        """What the two say together, or None if they disagree."""
        if self.dtype != other.dtype:
            return None
        if self.shape is None or other.shape is None:
            return other if self.shape is None else self
        pairs = list(zip(self.shape, other.shape, strict=False))
        if self.rank != other.rank or any(None not in pair and pair[0] != pair[1] for pair in pairs):
            return None
        return TensorType(self.dtype, tuple(second if first is None else first for first, second in pairs))

    def to_proto(self) -> TypeProto:
        return helper.make_tensor_type_proto(code_of(self.dtype), self.shape)

    def described(self, dim_names: Mapping[int, str] | None = None) -> str:
        """For a user, who need not know MLIR."""
        if self.shape is None:
            return str(self.dtype)
        sizes = [(dim_names or {}).get(axis, "?") if n is None else str(n) for axis, n in enumerate(self.shape)]
        return f"{self.dtype} [{', '.join(sizes)}]"

    def __str__(self) -> str:
        return self._spelling

    @functools.cached_property
    def _spelling(self) -> str:
        dims = "*x" if self.shape is None else "".join("?x" if size is None else f"{size}x" for size in self.shape)
        return f"tensor<{dims}{spell_element(code_of(self.dtype))}>"


def tensor_type_of(proto: TypeProto) -> TensorType | None:
    return _tensor_type(proto.tensor_type) if proto.HasField("tensor_type") else None


def _tensor_type(tensor: TypeProto.Tensor | TypeProto.SparseTensor) -> TensorType | None:
    if tensor.elem_type not in _ELEMENT_SPELLINGS:
        return None
    sizes = (dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim)
    return TensorType(dtype_of(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)


def spell(proto: TypeProto) -> str:
    return _spell_serialized(proto.SerializeToString())


@functools.lru_cache(maxsize=4096)
def _spell_serialized(serialized: bytes) -> str:
    proto = TypeProto.FromString(serialized)
    match proto.WhichOneof("value"):
        case "tensor_type":
            return str(tensor_type_of(proto) or UNKNOWN)
        case "sparse_tensor_type":
            return f"!onnx.Sparse<{_tensor_type(proto.sparse_tensor_type) or UNKNOWN}>"
        case "sequence_type":
            return f"!onnx.Seq<{spell(proto.sequence_type.elem_type)}>"
        case "optional_type":
            return f"!onnx.Opt<{spell(proto.optional_type.elem_type)}>"
        case "map_type" if key := spell_element(proto.map_type.key_type):
            return f"!onnx.Map<{key}, {spell(proto.map_type.value_type)}>"
    return UNKNOWN


@functools.lru_cache(maxsize=4096)
def read_tensor(spelling: str) -> TensorType | None:
    match = _TENSOR.fullmatch(spelling)
    if match is None or (code := read_element(match["element"])) is None:
        return None
    if match["unranked"]:
        return TensorType(dtype_of(code))
    sizes = match["dims"].split("x")[:-1]
    return TensorType(dtype_of(code), tuple(None if size == "?" else int(size) for size in sizes))


def without_layout(spelling: str) -> str:
    """onnx-mlir marks the tensors that it stores in another order."""
    return re.sub(r", #onnx\.layout<[^<>]*>", "", spelling)


def read(spelling: str) -> TypeProto | None:
    """The ONNX type with this spelling: empty if it is unknown, and None if ONNX has no such type."""
    if spelling == UNKNOWN:
        return TypeProto()
    if tensor := read_tensor(spelling):
        return tensor.to_proto()
    match = _CONTAINER.fullmatch(spelling)
    if match is None or (inner := read(match["inner"])) is None:
        return None
    if match["kind"] == "Map":
        key = read_element(match["key"])
        return None if key is None else helper.make_map_type_proto(key, inner)
    if match["kind"] == "Sparse":
        dense = tensor_type_of(inner)
        return helper.make_sparse_tensor_type_proto(code_of(dense.dtype), dense.shape) if dense else TypeProto()
    return helper.make_sequence_type_proto(inner) if match["kind"] == "Seq" else helper.make_optional_type_proto(inner)


@functools.lru_cache(maxsize=4096)
def schema_name(spelling: str) -> str | None:
    """The type as `onnx.defs` writes it, such as `seq(tensor(float))`; None where that cannot be told."""
    if tensor := read_tensor(spelling):
        return f"tensor({TensorProto.DataType.Name(code_of(tensor.dtype)).lower()})"
    match = _CONTAINER.fullmatch(spelling)
    if match and match["kind"] in ("Seq", "Opt") and (inner := schema_name(match["inner"])):
        return f"{'seq' if match['kind'] == 'Seq' else 'optional'}({inner})"
    return None


def is_plain(dtype: DType) -> bool:
    """Whether NumPy computes with it as a runtime does."""
    return dtype in FLOATS or (dtype.isbuiltin == 1 and dtype.kind in "biu")


def without_shapes(spelling: str) -> str:
    return re.sub(r"tensor<(\*x|([0-9?]+x)*)", "tensor<*x", spelling)


def element_of(spelling: str) -> str:
    """Of a sequence; any other type stays."""
    return match["inner"] if (match := _CONTAINER.fullmatch(spelling)) and match["kind"] == "Seq" else spelling
