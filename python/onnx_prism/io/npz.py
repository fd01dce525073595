"""Named arrays in .npz files."""

import io
import zipfile
import zlib
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from onnx_prism.io import files
from prism_passes.dialect.types import BFLOAT16, Array
from prism_passes.errors import ModelError, first_line
from prism_passes.reading import PathLike, read_bytes


def read(path: PathLike) -> dict[str, Array]:
    data = read_bytes(path)
    if not zipfile.is_zipfile(io.BytesIO(data)):
        raise ModelError.about(path, "this is not an .npz file; write it with numpy.savez(path, NAME=array, ...)")
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (ValueError, EOFError, MemoryError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError.about(path, f"cannot be read as an .npz of plain arrays: {first_line(error)}") from None
    return {name: _native(array) for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _native(array: Array) -> Array:
    if array.dtype == "V2":  # the format has no name for bfloat16
        return array.view(BFLOAT16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _storable(array: Array) -> Array:
    """The format has no names for the types of 8 bits and fewer that NumPy lacks. These hold all their values."""
    if array.dtype.type.__module__ != ml_dtypes.__name__ or array.dtype == BFLOAT16:
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.int8)


def write(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """numpy.savez takes names as keywords, so it cannot store an output named `file`."""
    files.ARRAYS.check_name(path)
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, _storable(array), allow_pickle=False)
