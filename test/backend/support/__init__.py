"""What the tests share. The helpers that most of them need can be imported from here."""

from support.comparing import assert_close, assert_same_outputs
from support.folders import FORMATS, MODELS, ONNX_MLIR_TEXT, ROOT
from support.graphs import BFLOAT16, NLL, SCE, declare, loss_model, model_of, operators_in, parse
from support.loss_routes import FORMS, run_route
from support.marks import slow_unless
from support.node_tests import data_of, onnx_cases
from support.running import (
    by_name,
    compiled,
    lowered_text,
    onnxruntime_session,
    run_named,
    run_onnxruntime,
    run_reference,
)

__all__ = [
    "BFLOAT16",
    "FORMATS",
    "FORMS",
    "MODELS",
    "NLL",
    "ONNX_MLIR_TEXT",
    "ROOT",
    "SCE",
    "assert_close",
    "assert_same_outputs",
    "by_name",
    "compiled",
    "data_of",
    "declare",
    "loss_model",
    "lowered_text",
    "model_of",
    "onnx_cases",
    "onnxruntime_session",
    "operators_in",
    "parse",
    "run_named",
    "run_onnxruntime",
    "run_reference",
    "run_route",
    "slow_unless",
]
