"""What a user does with a model, through the commands. Each step returns a cell of the table, or raises."""

import functools
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from hub import gradients
from hub.catalog import Entry, Published
from huggingface_hub import hf_hub_download

GRADIENT_TOLERANCE = 1e-3
NOT_TAKEN = "-"


class Failure(Exception):
    pass


def prism(folder: Path, *arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", "onnx_prism", *arguments], cwd=folder, capture_output=True, text=True)
    print(done.stderr, end="", file=sys.stderr, flush=True)
    if done.returncode:
        raise Failure(f"onnx-prism {' '.join(arguments)}\n{done.stdout}")
    return done.stdout


def largest_error(verdict: str) -> str:
    return f"{max(map(float, re.findall(r'largest error (.+)', verdict))):.1g}"


def session_of(path: Path) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def fetch(model: Entry, folder: Path) -> None:
    np.savez(folder / "batch.npz", **model.feeds)
    if (folder / "model.onnx").exists():
        return
    if isinstance(model, Published):
        shutil.copyfile(hf_hub_download(model.repository, model.file), folder / "model.onnx")
    else:
        from hub import checkpoints  # PyTorch is slow to import

        checkpoints.export(model, folder / "model.onnx")


def check(_: Entry, folder: Path) -> str:
    report = json.loads(prism(folder, "check", "model.onnx", "--target", "tensorrt", "--json"))
    return f"{sum(row['nodes'] for row in report['unsupported'])} nodes"


def decompose(option: str, value: str, _: Entry, folder: Path) -> str:
    verdict = prism(folder, "decompose", "model.onnx", "-o", "plain.onnx", "--verify", option, value)
    for file in folder.glob("plain.onnx*"):
        file.unlink()
    return largest_error(verdict)


def compile(_: Entry, folder: Path) -> str:
    return largest_error(prism(folder, "compile", "model.onnx", "-o", "model.vmfb", "--verify"))


def grad(model: Entry, folder: Path) -> str:
    if isinstance(model, Published):
        return NOT_TAKEN
    from hub import checkpoints

    names = prism(folder, "grad", "model.onnx", "-o", "step.onnx", "--loss", "cross-entropy").splitlines()
    step = onnx.load(folder / "step.onnx", load_external_data=False)
    relus = [node.output[0] for node in step.graph.node if node.op_type == "Relu"]
    step.graph.output.extend(onnx.ValueInfoProto(name=name) for name in relus)
    onnx.save(step, folder / "step.onnx")
    shape = session_of(folder / "model.onnx")(model.feeds)["logits"].shape
    labels = np.random.default_rng(0).integers(shape[-1], size=shape[:-1])
    results = session_of(folder / "step.onnx")(model.feeds | {"labels": labels})
    weights = {tensor.name: tensor for tensor in step.graph.initializer}
    ours = {name: (onnx.numpy_helper.to_array(weights[name], str(folder)), results[f"{name}_grad"]) for name in names}
    loss, theirs = checkpoints.backward(model, labels, [results[name] for name in relus])
    errors = gradients.errors(ours, theirs)
    if lost := [name for name, (weight, _) in theirs.items() if weight.ndim > 1 and name not in errors]:
        raise Failure(f"no gradient for {lost}")
    errors["loss"] = abs(results["loss"] / loss - 1)
    if wrong := {name: error for name, error in errors.items() if not error <= GRADIENT_TOLERANCE}:
        raise Failure(f"these differ from PyTorch's: {wrong}")
    return f"{max(errors.values()):.1g}"


STEPS: dict[str, Callable[[Entry, Path], str]] = {
    "check": check,
    "tensorrt": functools.partial(decompose, "--target", "tensorrt"),
    "onnx-mlir": functools.partial(decompose, "--target", "onnx-mlir"),
    "opset-13": functools.partial(decompose, "--opset", "13"),
    "compile": compile,
    "grad": grad,
}
