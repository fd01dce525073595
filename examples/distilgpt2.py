"""distilgpt2 with its loss inside: export it, decompose it, compile it, and compare the loss with PyTorch's.

Needs the `torch` extra, downloads the model from huggingface.co, and writes about 2.5 GB. Run it with
`python3 tools/dev.py example`.
"""

import argparse
import logging
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

NAME = "distilbert/distilgpt2"
IGNORE_INDEX = -100
BATCHES = {
    "short": ["The tide came in before we reached the harbour.", "Nobody had told the cat."],
    "long": [
        "A compiler that refuses a model is a nuisance, but one that quietly computes the wrong number is far worse, "
        "because nobody finds out until the training run has been paid for.",
        "Bread needs only flour, water, salt and time.",
        "She folded the map, put it back in her coat, and walked on towards the lights of the town.",
    ],
}


class WithLoss(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, use_cache=False).loss


def tokenize(texts: list[str]) -> dict[str, torch.Tensor]:
    """Padded to one length, with the padding's labels ignored."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORE_INDEX)}


def export(model: WithLoss, inputs: dict[str, torch.Tensor], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch_and_sequence = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["loss"],
            dynamic_shapes=dict.fromkeys(inputs, batch_and_sequence),
            verbose=False,
        )


def prism(folder: Path, *arguments: str) -> None:
    print(f"$ onnx-prism {shlex.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "onnx_prism", *arguments], cwd=folder, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/distilgpt2"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    model, batches = WithLoss().eval(), {name: tokenize(texts) for name, texts in BATCHES.items()}
    export(model, batches["short"], folder / "original.onnx")
    expected = {}
    for name, inputs in batches.items():
        np.savez(folder / f"{name}.npz", **{key: tensor.numpy() for key, tensor in inputs.items()})
        with torch.no_grad():
            expected[name] = model(**inputs).item()

    for form in "onehot", "gather":
        prism(folder, "decompose", "original.onnx", "-o", f"{form}.onnx", "--loss-form", form, "--verify")
    for stem in "original", "onehot", "gather":
        prism(folder, "compile", f"{stem}.onnx", "-o", f"{stem}.vmfb")
        if b"cross_entropy_" not in (folder / f"{stem}.vmfb").read_bytes():
            sys.exit(f"{stem}.vmfb does not hold the loss kernel")
        for name, inputs in batches.items():
            prism(folder, "run", f"{stem}.vmfb", "--inputs", f"{name}.npz", "-o", "result.npz")
            loss = np.load(folder / "result.npz")["loss"]
            print(f"{stem}, {list(inputs['labels'].shape)} tokens: loss {loss:.6f}, PyTorch {expected[name]:.6f}")
            np.testing.assert_allclose(loss, expected[name], rtol=1e-5)


if __name__ == "__main__":
    main()
