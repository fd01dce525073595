"""distilgpt2 with its loss, on 4 x 128 tokens, compiled with a dynamic batch and sequence."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from benchmarks.timing import Comparison, milliseconds, session_of

import onnx_prism

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from distilgpt2 import WithLoss, export

EAGER, TOKENS, LEARNING_RATE = "PyTorch eager", "4 x 128 tokens", 1e-5


def distilgpt2(rounds: int) -> Iterator[Comparison]:
    torch.manual_seed(0)
    module, ids = WithLoss().eval(), torch.randint(50257, (4, 128))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
    with tempfile.TemporaryDirectory() as folder:
        export(module, batch, Path(folder, "model.onnx"))
        model = onnx.load(Path(folder, "model.onnx"))
    yield _forward(model, batch, rounds)
    yield _backward(model, module, batch, rounds)
    yield _with_update(model, module, batch, rounds)


def _feeds(batch: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def _forward(model: onnx.ModelProto, batch: dict[str, torch.Tensor], rounds: int) -> Comparison:
    compiled, session, feeds = onnx_prism.compile(model), session_of(model), _feeds(batch)
    runs = {"ours": lambda: compiled.run(feeds), "onnxruntime": lambda: session.run(None, feeds)}
    np.testing.assert_allclose(*(run() for run in runs.values()), rtol=1e-5)
    times = milliseconds(runs, rounds)
    return Comparison(
        "peers", f"distilgpt2 with its loss, {TOKENS}", times["ours"], "onnxruntime", times["onnxruntime"]
    )


def _backward(model: onnx.ModelProto, module: WithLoss, batch: dict[str, torch.Tensor], rounds: int) -> Comparison:
    compiled, feeds = onnx_prism.compile(onnx_prism.grad(model)), _feeds(batch)

    def eager() -> None:
        module.zero_grad()
        module(**batch).backward()

    eager()
    ours = compiled.run(feeds)[compiled.output_names.index("model.lm_head.weight_grad")]
    expected = module.model.lm_head.weight.grad
    np.testing.assert_allclose(ours, expected, atol=1e-4 * expected.abs().max().item())
    del ours  # its memory is free again for the timed runs
    times = milliseconds({"ours": lambda: compiled.run(feeds), EAGER: eager}, rounds)
    return Comparison("peers", "the same with all gradients", times["ours"], EAGER, times[EAGER])


def _with_update(model: onnx.ModelProto, module: WithLoss, batch: dict[str, torch.Tensor], rounds: int) -> Comparison:
    step = onnx_prism.compile(onnx_prism.grad(model, optimizer="adamw"))
    trainer, feeds = onnx_prism.Trainer(model, step, learning_rate=LEARNING_RATE), _feeds(batch)
    optimizer = torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE, fused=True)

    def eager() -> float:
        optimizer.zero_grad()
        (loss := module(**batch)).backward()
        optimizer.step()
        return loss.item()

    for _ in range(2):
        np.testing.assert_allclose(trainer.step(feeds)["loss"], eager(), rtol=1e-4)
    times = milliseconds({"ours": lambda: trainer.step(feeds), EAGER: eager}, rounds)
    return Comparison("peers", "the same with an AdamW update", times["ours"], f"{EAGER}, fused AdamW", times[EAGER])
