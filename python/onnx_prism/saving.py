"""Writing a model, so that at every moment the output and the data file that it names belong together."""

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from google.protobuf import message

from onnx_prism import files, outputs, weights_in_place
from onnx_prism.data_file import DataFile
from onnx_prism.model import Model
from onnx_prism.model_files import BINARY, MLIR, Source, format_of
from onnx_prism.printing import print_model
from prism_passes.errors import Error, ModelError, UsageError, printable
from prism_passes.reading import PathLike


def save(model: Model, path: PathLike) -> None:
    """Write the model in the format of the path's extension, and its external data beside it. This edits the model."""
    outputs.MODEL.check_name(path)
    output, data = Path(path), DataFile(model)
    if not output.is_symlink() and output.resolve() in data.source_files():
        raise UsageError(f"cannot write {path}: it holds the weights of {model.file}; choose another name")
    if data and format_of(path) != MLIR:
        _save_with_data(model, data, output)
    else:
        with files.replacing(path) as file:
            _write(model, output, file)


def data_files_of(output: PathLike) -> tuple[Path, Path]:
    """The final one, and the interim one."""
    return Path(f"{output}.data"), Path(f"{output}.data.interim")


def _write(model: Model, output: Path, file: BinaryIO) -> None:
    try:
        if format_of(output) == BINARY:
            weights_in_place.write(model, file)
        else:
            model.embed(filter(model.is_in_place, model.tensors()))
            file.write(print_model(model, format_of(output), str(output)).encode())
    except (message.EncodeError, ValueError):
        raise ModelError.about(output, "the model passes ONNX's limit of 2 GB even without its weights") from None


def _save_with_data(model: Model, data: DataFile, output: Path) -> None:
    """Two files cannot be replaced at once. So an earlier output first gives way to one with an interim data file."""
    final, interim = data_files_of(output)
    if files.is_stream(output):
        raise UsageError(f"cannot write {output}: the model needs a data file beside it; name a plain file")
    if printable(final.name) != final.name:
        raise UsageError(f"cannot write {output}: a model cannot refer to such a name; choose another")
    with files.drafts(output) as drafts:
        in_place = data.is_all_in(final)
        is_written = in_place or data.equals(final)
        for data_path in [interim] if is_written else [interim, final]:
            _spare_the_input(model, data, output, data_path)
        stages = [interim, final] if not is_written and _depends_on(output, final) else [final]
        for step, data_path in enumerate([] if is_written else stages):
            with drafts.add(data_path, step) as file:
                data.write(file, data_path.name)
        for step, data_path in enumerate(stages):
            data.point_tensors_at(data_path.name, in_place=in_place)
            with drafts.add(output, step) as file:
                _write(model, output, file)
    with suppress(OSError):
        interim.unlink()


def _spare_the_input(model: Model, data: DataFile, output: Path, data_path: Path) -> None:
    """Its files may be replaced only along with the input itself."""
    if model.folder is None or data_path.is_symlink():
        return
    source = model.folder / Path(model.file).name
    if data_path.resolve() in (*data.source_files(), source.resolve()) and source.resolve() != output.resolve():
        raise UsageError(f"cannot write {data_path}: it belongs to {model.file}; choose another name")


def _depends_on(output: Path, data_path: Path) -> bool:
    if not (output.is_file() and data_path.is_file()):
        return False
    try:
        return data_path.resolve() in DataFile(Source.open(output, in_place=True).model()).source_files()
    except Error:  # it is broken already
        return False
