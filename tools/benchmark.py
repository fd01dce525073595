"""Time the compiled loss and both decomposed forms beside their peers, and print the table in docs/performance.md.

Needs the `torch` extra. All contenders take turns within each round, so that they share the machine's moods.
"""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

import onnx_prism

IGNORE_INDEX = -100
OURS, READ, COMPILED_PEER, ORIGINAL = "onnx-prism", "reading the scores once", "torch.compile", "onnxruntime"
GATHER = "onnxruntime, gather form"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SETTLE_SECONDS = 0.05  # thread pools spin for a while after their work, which would slow the next contender


def loss_model(shape: Sequence[int]) -> onnx.ModelProto:
    node = helper.make_node("SoftmaxCrossEntropyLoss", ["scores", "labels"], ["loss"], ignore_index=IGNORE_INDEX)
    inputs = [
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", *shape[1:]]),
        helper.make_tensor_value_info("labels", TensorProto.INT64, ["batch", *shape[2:]]),
    ]
    graph = helper.make_graph([node], "loss", inputs, [helper.make_tensor_value_info("loss", TensorProto.FLOAT, [])])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def contenders(shape: Sequence[int], ignored_share: float) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    scores, labels = torch.randn(*shape), torch.randint(shape[1], (shape[0], *shape[2:]))
    labels[torch.rand(labels.shape) < ignored_share] = IGNORE_INDEX
    feeds = {"scores": scores.numpy(), "labels": labels.numpy()}
    numpy_feeds = {name: array.copy() for name, array in feeds.items()}
    model = loss_model(shape)
    compiled = onnx_prism.compile(model)

    def eager() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(scores, labels, ignore_index=IGNORE_INDEX)

    torch.compiler.reset()
    compiled_peer = torch.compile(torch.nn.functional.cross_entropy)
    torch._dynamo.mark_dynamic(scores, 0)
    torch._dynamo.mark_dynamic(labels, 0)

    def on_onnxruntime(variant: onnx.ModelProto) -> Callable[[], object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        session = onnxruntime.InferenceSession(variant.SerializeToString(), options)
        return lambda: session.run(None, feeds)[0]

    pool, parts = ThreadPoolExecutor(CORES), np.array_split(feeds["scores"].reshape(-1), CORES)
    return {
        READ: lambda: list(pool.map(np.max, parts)),
        OURS: lambda: compiled.run(feeds)[0],
        f"{OURS}, from unaligned NumPy arrays": lambda: compiled.run(numpy_feeds)[0],
        COMPILED_PEER: lambda: compiled_peer(scores, labels, ignore_index=IGNORE_INDEX),
        "PyTorch eager": eager,
        ORIGINAL: on_onnxruntime(model),
        GATHER: on_onnxruntime(onnx_prism.decompose(model, loss_form="gather")),
        "onnxruntime, one-hot form": on_onnxruntime(onnx_prism.decompose(model, loss_form="onehot")),
    }


def measure(shape: Sequence[int], ignored_share: float, rounds: int) -> dict[str, float]:
    """Median milliseconds. A contender with a wrong loss ends the run."""
    runs = contenders(shape, ignored_share)
    losses = {name: run() for name, run in runs.items()}
    for name in losses.keys() - {READ}:
        np.testing.assert_allclose(
            np.asarray(losses[name]), np.asarray(losses["PyTorch eager"]), rtol=1e-4, err_msg=name
        )
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(SETTLE_SECONDS)
            run()  # wakes the contender's threads
            start = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(samples) for name, samples in times.items()}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["2048x50257", "16384x1000", "8x21x512x512"], metavar="NxCx...")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--ignored", type=float, default=0.0, help="the share of labels at ignore_index (default: 0)")
    options = parser.parse_args()
    torch.set_num_threads(CORES)
    columns = [measure([*map(int, shape.split("x"))], options.ignored, options.rounds) for shape in options.shapes]

    def row(*cells: str) -> None:
        print("| " + " | ".join(cells) + " |")

    print(f"{processor()}, {CORES} cores; torch {torch.__version__}, onnxruntime {onnxruntime.__version__}\n")
    row("ms", *options.shapes)
    row("---", *["---:"] * len(columns))
    for name in columns[0]:
        row(name, *(f"{column[name]:.1f}" for column in columns))
    for name, peer in (OURS, COMPILED_PEER), (OURS, READ), (GATHER, ORIGINAL):
        row(f"**{name} / {peer}**", *(f"**{column[name] / column[peer]:.2f}**" for column in columns))


if __name__ == "__main__":
    main()
