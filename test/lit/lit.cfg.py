import os
import shutil
import sys
import sysconfig
from pathlib import Path

import lit.formats

config.name = "onnx-prism"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_source_root = str(Path(__file__).parent)

root = Path(__file__).resolve().parents[2]
config.test_exec_root = str(root / "build" / "lit")
config.environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + config.environment["PATH"]
config.substitutions += [("%{python}", sys.executable)]
config.substitutions += [("FileCheck", "filecheck"), ("%{models}", str(root / "test" / "models"))]
config.environment["PYTHONPATH"] = os.pathsep.join([str(root / "passes"), str(root / "python")])  # this checkout's own
config.environment["ONNX_PRISM_TRACEBACK"] = "1"  # a bug must not pass for a refusal

config.available_features |= {program for program in ("onnx-mlir", "onnx-mlir-opt") if shutil.which(program)}
