"""onnxruntime is optional: its many builds share one folder, so installing one would overwrite the user's."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto, helper

from onnx_prism.io.model import Model, point_at
from prism_passes.dialect import types
from prism_passes.errors import Error, first_line

_OLDEST = (1, 23)
_IR_VERSION_THAT_ALL_READ = 10


class MissingRuntime(Error, ImportError):
    """No build of onnxruntime is installed that will do."""


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise MissingRuntime(f"this needs onnxruntime ({first_line(error)}); run: pip install onnxruntime") from None
    if tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:2])) < _OLDEST:
        needs = f"this needs onnxruntime {'.'.join(map(str, _OLDEST))} or newer, not {onnxruntime.__version__}"
        raise MissingRuntime(f"{needs}; run: pip install --upgrade {onnxruntime.package_name}")
    return onnxruntime


def onnxruntime_session(
    model: Model,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    *,
    optimized: bool = False,
    threads: int = 0,
    settings: Mapping[str, str] | None = None,
    profile: os.PathLike[str] | None = None,
    options: Any = None,
) -> Any:
    """Unless it is optimised, it runs the model's very nodes, and holds on to as little memory as it can."""
    onnxruntime = import_onnxruntime()
    for info in model.proto.graph.input:
        if (tensor := types.tensor_type_of(info.type)) and tensor.dtype.isbuiltin != 1:
            raise Error(f"its Python interface has no {tensor.dtype}")
    entries = dict(settings or {})
    if options is None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, os.fspath(profile)
    if not optimized:
        onnxruntime.set_default_logger_severity(4)  # some kernels warn past the session's own log
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        entries |= {"session.disable_prepacking": "1", "session.intra_op.allow_spinning": "0"}
    if model.data_files():
        model, entries["session.model_external_initializers_file_folder_path"] = _without_links(model)
    for key, value in entries.items():
        try:
            options.get_session_config_entry(key)  # the caller's own stays
        except RuntimeError:
            options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(_serialized(model.proto), options, list(providers))
    for output in session.get_outputs():  # it would return the bits of a float8 as integers
        if odd := re.search(r"bfloat16|float[468]\w+|u?int[24]\b", output.type):
            raise Error(f"its Python interface has no {odd[0]}")
    return session


def _without_links(model: Model) -> tuple[Model, str]:
    """And the folder of its data. onnxruntime follows no link out of the folder, as a Hugging Face cache needs."""
    model, folder = model.copy(), os.path.commonpath([path.parent for path in model.data_files()])
    for tensor in model.external_tensors():
        extent = model.extent(tensor)
        point_at(tensor, str(extent.path.relative_to(folder)), extent.offset, extent.length)
    return model, folder


def _serialized(proto: ModelProto) -> bytes:
    """Each build refuses newer IR versions, although only the opsets need them. Of two fields, the later counts."""
    needed = max(helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True), _IR_VERSION_THAT_ALL_READ)
    older = ModelProto(ir_version=needed).SerializeToString() if needed < proto.ir_version else b""
    return proto.SerializeToString() + older
