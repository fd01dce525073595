"""Runs each NAME.onnx in a folder on NAME.npz. It is started with the Python that has onnxruntime-training."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
options.log_severity_level, options.intra_op_num_threads = 4, 1
for path in Path(sys.argv[1]).glob("*.onnx"):
    try:
        results = onnxruntime.InferenceSession(str(path), options).run(None, dict(np.load(path.with_suffix(".npz"))))
        np.savez(path.with_suffix(".out.npz"), *results)
    except Exception as error:
        path.with_suffix(".error").write_text(str(error))
