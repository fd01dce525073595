"""A LoRA step of the 4-bit SmolLM2 beside PyTorch with PEFT, each in a process of its own. Linux only."""

import functools
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "examples"))

from benchmarks.memory import mebibytes
from benchmarks.timing import Comparison
from finetune_lora import ALPHA, LAYERS, LEARNING_RATE, RANK, inputs_for, training_step

import onnx_prism

TOKENS = np.random.default_rng(0).integers(1000, size=(2, 128))


def _ours(model: Path, folder: Path) -> Callable[[], float]:
    feeds = dict(np.load(folder / "batch.npz"))
    trainer = onnx_prism.Trainer(model, onnx_prism.load(folder / "step.vmfb"), learning_rate=LEARNING_RATE)
    trainer.save_adapter(folder / "adapter.npz")
    return lambda: float(trainer.step(feeds)["loss"])


def _theirs(model: Path, folder: Path) -> Callable[[], float]:
    import peft  # not in our process, whose memory is measured too
    import torch
    import transformers

    inner = transformers.AutoModelForCausalLM.from_pretrained(folder / "dequantized", dtype=torch.float32)
    layers = [glob.removeprefix("*.") for glob in LAYERS]
    tuned = peft.get_peft_model(inner, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=layers))
    first = {name.partition(".layers.")[2]: torch.from_numpy(x) for name, x in np.load(folder / "adapter.npz").items()}
    trained = {name.partition(".layers.")[2]: x for name, x in tuned.named_parameters() if x.requires_grad}
    for name, weight in trained.items():
        weight.data = first[name.replace(".default", "")]
    optimizer, tokens = torch.optim.AdamW(trained.values(), LEARNING_RATE, fused=True), torch.from_numpy(TOKENS)

    def step() -> float:
        (loss := tuned(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _write_dequantized(model: Path, folder: Path) -> None:
    """The checkpoint with the weights that the 4-bit file stands for."""
    import onnx
    import torch
    import transformers
    from benchmarks.published import DECODER

    graph = onnx.load(model).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    whole = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    whole.config.tie_word_embeddings = False
    linear = [each for each in whole.modules() if isinstance(each, torch.nn.Linear)]
    for layer, node in zip(linear, (x for x in graph.node if x.op_type == "MatMulNBits"), strict=True):
        codes, scales = stored[node.input[1]], stored[node.input[2]]
        steps = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:2], -1).astype(np.float32) - 8
        weight = (steps * scales.reshape(len(codes), -1, 1)).reshape(layer.weight.shape)
        layer.weight = torch.nn.Parameter(torch.from_numpy(weight))
    whole.save_pretrained(folder / "dequantized")


def steps(rounds: int) -> Iterator[Comparison]:
    from benchmarks.published import decoder_in_4_bits

    model, tools = decoder_in_4_bits(), Path(__file__).parents[1]

    def take_a_step(process: subprocess.Popen) -> list[float]:
        time.sleep(0.3)  # until the other's threads stop spinning
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        onnx_prism.compile(training_step(model), output=(folder := Path(name)) / "step.vmfb")
        np.savez(folder / "batch.npz", **inputs_for(model, TOKENS), labels=TOKENS)
        _write_dequantized(model, folder)
        commands = ([sys.executable, "-m", __name__, side, model, folder] for side in _SIDES)
        sides = [
            stack.enter_context(subprocess.Popen(x, stdin=PIPE, stdout=PIPE, text=True, cwd=tools)) for x in commands
        ]
        losses, times, peaks = np.transpose([list(map(take_a_step, sides)) for _ in range(rounds + 1)], (2, 1, 0))
    np.testing.assert_allclose(*losses, rtol=1e-3)
    for work, (ours, theirs), unit in ("a step", np.median(times[:, 1:], 1), "s"), ("peak memory", peaks[:, -1], "MiB"):
        yield Comparison("lora", work, ours, "PyTorch with PEFT", theirs, unit)


_SIDES = {"ours": _ours, "theirs": _theirs}

if __name__ == "__main__":
    step = functools.cache(lambda: _SIDES[sys.argv[1]](*map(Path, sys.argv[2:])))
    for _ in sys.stdin:
        start = time.perf_counter()
        print(json.dumps([step()(), time.perf_counter() - start, mebibytes("VmHWM")]), flush=True)
