"""Fine-tune distilgpt2 on stock onnxruntime, with PyTorch taking the same steps beside it.

Needs the `torch` extra and about 6 GB of memory, and downloads the model from huggingface.co. Run it with
`python3 tools/dev.py finetune`.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from distilgpt2 import BATCHES, WithLoss, tokenize

import onnx_prism

LEARNING_RATE = 5e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("build/distilgpt2-tuned.onnx"))
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    module, batches = WithLoss().eval(), [tokenize(texts) for texts in BATCHES.values()]  # eval: without dropout
    sizes = {name: {0: "batch", 1: "sequence"} for name in batches[0]}
    model = onnx_prism.torch.export(module, (), batches[0], dynamic_shapes=sizes, output_names=["loss"])
    trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, optimizer="adamw"), learning_rate=LEARNING_RATE)
    optimizer = torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE)

    print("step  tokens   onnxruntime   PyTorch")
    for step in range(options.steps):
        batch = batches[step % len(batches)]
        feeds = {name: tensor.numpy() for name, tensor in batch.items()}
        loss = trainer.step(feeds)["loss"]
        optimizer.zero_grad()
        expected = module(**batch)
        expected.backward()
        optimizer.step()
        print(f"{step + 1:4}  {'x'.join(map(str, feeds['labels'].shape)):6}  {loss:12.6f}  {expected.item():8.6f}")
        np.testing.assert_allclose(loss, expected.item(), rtol=1e-3)

    options.output.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(trainer.trained_model(), options.output)
    (loss,) = onnxruntime.InferenceSession(options.output).run(None, feeds)
    with torch.no_grad():
        expected = module(**batch).item()
    print(f"wrote {options.output}, whose loss on the last batch is {loss:.6f} (PyTorch {expected:.6f})")
    np.testing.assert_allclose(loss, expected, rtol=1e-3)


if __name__ == "__main__":
    main()
