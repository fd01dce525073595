"""Running a model on onnxruntime, on ONNX's evaluator, or compiled."""

import functools
import warnings

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import onnx_prism
from onnx_prism.api.compiling import lowered
from onnx_prism.io.model_files import Source
from prism_passes.backend.pipeline import CompilePipeline


def onnxruntime_session(model, *, optimized=False, threads=1):
    """Unoptimised, it runs the very nodes under test. With 0 threads it uses every core."""
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_onnxruntime(model, feeds):
    return onnxruntime_session(model).run(None, feeds)


def by_name(model, outputs):
    return dict(zip([info.name for info in model.graph.output], outputs, strict=True))


def run_named(model, **feeds):
    return by_name(model, run_onnxruntime(model, feeds))


def run_reference(model, feeds):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


@functools.lru_cache(maxsize=64)
def _compiled(serialized, device, arch):
    return onnx_prism.compile(onnx.ModelProto.FromString(serialized), device=device, arch=arch)


def compiled(model, device="cpu", arch=None):
    return _compiled(model.SerializeToString(), device, arch)


def lowered_text(model, device="cpu", arch=None):
    return lowered(Source.open(model), CompilePipeline(device, arch), None).text
