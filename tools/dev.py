"""Set up .venv if need be, then run a task in it. Needs nothing but Python 3.11 or newer."""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
TORCH = "torch==2.13.0"  # the version that docs/performance.md was measured with
ORACLE = ["onnxruntime-training-cpu==1.19.2", "numpy<2"]

LIT = ["lit", "--succinct", "--verbose", "test/lit"]
PYTEST = ["pytest", "--numprocesses=auto", "--dist=worksteal", "--quiet"]
LAYERS = ["lint-imports", "--no-cache", "--no-logo"]
DEMO = ["onnx-prism", "decompose", "examples/classifier.onnxtext", "-o", "build/classifier.onnx", "--verify"]
# Each task's extra, and its commands. Further arguments go to the last one.
TASKS: dict[str, tuple[str | None, list[list[str]]]] = {
    "demo": (None, [DEMO]),
    "test": ("test", [LIT, PYTEST]),
    "lit": ("test", [LIT]),
    "backend": ("test", [PYTEST]),
    "slow": ("test", [[*PYTEST, "-m", "slow"]]),
    "oracle": ("test", [[*PYTEST, "-m", "oracle"]]),
    "core": ("test", [["python", "test/backend/count_node_tests.py", "core"]]),
    "compiled": ("test", [["python", "test/backend/count_node_tests.py", "compiled"]]),
    "mutants": ("test", [["python", "test/backend/count_mutants.py"]]),
    "lint": ("lint", [["ruff", "check", "."], ["ruff", "format", "--check", "."], LAYERS, ["mypy"]]),
    "wheel": ("package", [["python", "tools/check_package.py"]]),
    "torch": ("test,torch", [[*PYTEST, "test/torch"]]),
    "classical": ("test,classical", [[*PYTEST, "test/classical"]]),
    "example": ("onnxruntime,torch", [["python", "examples/distilgpt2.py"]]),
    "finetune": ("onnxruntime,torch", [["python", "examples/finetune_distilgpt2.py"]]),
    "lora": ("onnxruntime", [["python", "examples/finetune_lora.py"]]),
    "models": ("onnxruntime,torch", [["python", "tools/models.py"]]),
    "toolchains": ("onnxruntime,benchmark", [["python", "tools/toolchains.py"]]),
    "docs": (None, [["python", "tools/operator_table.py"]]),
    "onnxruntime-target": ("onnxruntime", [["python", "tools/onnxruntime_target.py"]]),
    "onnx-mlir-tests": (None, [["python", "tools/onnx_mlir_tests.py"]]),
    "benchmark": ("onnxruntime,torch,benchmark", [["python", "tools/benchmark.py"]]),
}


def set_up(extra: str | None) -> None:
    stamp = VENV / f"installed-{extra or 'base'}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing onnx-prism into {VENV}", file=sys.stderr, flush=True)
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pins = [TORCH] if "torch" in (extra or "") else []
    run(["python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else ".", *pins])
    stamp.write_text(wanted)


def set_up_oracle() -> None:
    """onnxruntime-training cannot share an environment with onnxruntime. It has no build for Python 3.13 or later."""
    python = ROOT / "build" / "oracle" / BIN.name / "python"
    if "ORACLE_PYTHON" not in os.environ:
        venv.create(python.parents[1], with_pip=True, symlinks=os.name != "nt")
        run([str(python), "-m", "pip", "install", "--quiet", *ORACLE])
        os.environ["ORACLE_PYTHON"] = str(python)


def run(command: list[str]) -> None:
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"}
    if status := subprocess.call([str(BIN / command[0]), *command[1:]], cwd=ROOT, env=environment):
        sys.exit(status)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("onnx-prism needs Python 3.11 or newer")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task's command")
    options = parser.parse_args()
    extra, (*first, last) = TASKS[options.task]
    set_up(extra)
    (ROOT / "build").mkdir(exist_ok=True)
    if options.task == "oracle":
        set_up_oracle()
    for command in (*first, [*last, *options.arguments]):
        run(command)


if __name__ == "__main__":
    main()
