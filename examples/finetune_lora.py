"""Fine-tune a language model with LoRA, from its .onnx file alone. It may have 4-bit weights, and a key-value cache.

The result runs on stock onnxruntime. Run it with `python3 tools/dev.py lora MODEL.onnx`.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

import onnx_prism

LAYERS, RANK, ALPHA, LEARNING_RATE = ["*.q_proj", "*.v_proj"], 8, 16, 1e-3


def training_step(model: Path) -> onnx.ModelProto:
    adapters = {"lora": LAYERS, "lora_options": {"rank": RANK, "alpha": ALPHA}}
    return onnx_prism.grad(model, **adapters, loss="cross-entropy", loss_options={"shift": True}, optimizer="adamw")


def inputs_for(model: Path, tokens: np.ndarray) -> dict[str, np.ndarray]:
    """Whole sequences, after an empty cache."""
    feeds = {}
    for info in onnx.load(model, load_external_data=False).graph.input:
        if len(sizes := [dim.dim_value for dim in info.type.tensor_type.shape.dim]) == 4:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            feeds[info.name] = np.zeros([len(tokens), sizes[1], 0, sizes[3]], dtype)
        elif "position" in info.name:
            feeds[info.name] = np.indices(tokens.shape)[1]
        else:
            feeds[info.name] = np.ones_like(tokens) if "mask" in info.name else tokens
    return feeds


def main() -> None:
    import onnxruntime  # only to try the result

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", nargs="?", type=Path, default=Path("build/tuned.onnx"))
    parser.add_argument("--tokens", type=Path, help="an .npy file of [sequences, length] (default: random ones)")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    tokens = np.load(options.tokens) if options.tokens else np.random.default_rng(0).integers(1000, size=(2, 128))
    feeds = inputs_for(options.model, tokens := tokens.astype(np.int64))
    step = onnx_prism.compile(training_step(options.model))
    trainer = onnx_prism.Trainer(options.model, step, learning_rate=LEARNING_RATE)
    for count in range(options.steps):
        print(f"step {count + 1}: loss {trainer.step(feeds | {'labels': tokens})['loss']:.5f}")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    onnx_prism.save(trainer.trained_model(), options.output)
    trainer.save_adapter(adapter := options.output.with_suffix(".adapter.npz"))
    logits = onnxruntime.InferenceSession(options.output).run(None, feeds)[0][:, :-1].astype(np.float64)
    losses = np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    print(f"wrote {options.output} and {adapter}; on onnxruntime, its loss is {losses.mean():.5f}")


if __name__ == "__main__":
    main()
