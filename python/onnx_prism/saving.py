"""Writing a model, so that at every moment the output and the data file that it names belong together."""

from contextlib import suppress
from pathlib import Path

from google.protobuf import message
from onnx import ModelProto, serialization

from onnx_prism import files
from onnx_prism.data_file import DataFile
from onnx_prism.importer import import_model
from onnx_prism.model import Model, graphs_in, nodes_in
from onnx_prism.model_files import MLIR, ONNX_TEXT, Source, format_of
from prism_passes.dialect import text
from prism_passes.dialect.annotations import PREFIX
from prism_passes.dialect.provenance import Provenance
from prism_passes.errors import Diagnostic, Error, ModelError, Place, UsageError, printable
from prism_passes.reading import PathLike
from prism_passes.transforms.standardize import prepare_for_text


def save(model: Model, path: PathLike) -> list[Diagnostic]:
    """Write the model in the format of the path's extension, and its external data beside it.

    This edits the model. Returns warnings about what the format cannot hold.
    """
    output, data = Path(path), DataFile(model)
    if not output.is_symlink() and output.resolve() in data.source_files():
        raise UsageError(f"cannot write {path}: it holds the weights of {model.file}; choose another name")
    losses = _lost_in_onnx_text(model) if format_of(path) == ONNX_TEXT else []
    if format_of(path) == MLIR:
        program = import_model(model, freeze_defaults=True)
        prepare_for_text(program)
        files.write_bytes(path, text.print_program(program).encode())
        frozen = "has a default value, and is a constant in .mlir; write .onnx to keep it an input"
        losses = [f"input '{name}' {frozen}" for name in program.frozen_inputs[:1]]
        if any(entry.key.startswith(PREFIX) for node in nodes_in(model.proto) for entry in node.metadata_props):
            losses.append("its padding rows and gradient stops are lost in .mlir; run `grad` on the .onnx")
    elif data:
        _save_with_data(model, data, output)
    else:
        files.write_bytes(path, _serialized(model.proto, output))
    return [Diagnostic(Place(str(path)), loss, "warning") for loss in losses]


def _lost_in_onnx_text(model: Model) -> list[str]:
    nodes = list(nodes_in(model.proto))
    has_sparse_attribute = any(each.HasField("sparse_tensor") for node in nodes for each in node.attribute)
    if has_sparse_attribute or any(graph.sparse_initializer for graph in graphs_in(model.proto)):
        raise ModelError.about(model.file, "it has a sparse tensor, which ONNX's text syntax lacks; write .onnx")
    if any(node.metadata_props or (node.doc_string and not Provenance.read(node.doc_string)) for node in nodes):
        return ["ONNX's text syntax has no doc strings or metadata on nodes; write .onnx to keep them"]
    return []


def _serialized(proto: ModelProto, output: Path) -> bytes:
    try:
        return bytes(serialization.registry.get(format_of(output)).serialize_proto(proto))
    except (message.EncodeError, ValueError):
        raise ModelError.about(output, "the model passes ONNX's limit of 2 GB even without its weights") from None


def _save_with_data(model: Model, data: DataFile, output: Path) -> None:
    """Two files cannot be replaced at once. So an earlier output first gives way to one with an interim data file."""
    final, interim = Path(f"{output}.data"), Path(f"{output}.data.interim")
    if files.is_stream(output):
        raise UsageError(f"cannot write {output}: the model needs a data file beside it; name a plain file")
    if printable(final.name) != final.name:
        raise UsageError(f"cannot write {output}: a model cannot refer to such a name; choose another")
    with files.drafts(output) as drafts:
        in_place = data.is_all_in(final)
        is_written = in_place or data.equals(final)
        if not is_written:
            _spare_the_input(model, data, output, final)
        stages = [interim, final] if not is_written and _depends_on(output, final) else [final]
        for step, data_path in enumerate([] if is_written else stages):
            with drafts.add(data_path, step) as file:
                data.write(file, data_path.name)
        for step, data_path in enumerate(stages):
            data.point_tensors_at(data_path.name, in_place=in_place)
            with drafts.add(output, step) as file:
                file.write(_serialized(model.proto, output))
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
        return data_path.resolve() in DataFile(Source.open(output).model()).source_files()
    except Error:  # it is broken already
        return False
