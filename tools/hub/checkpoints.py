"""PyTorch's side: exporting a checkpoint as a user would, and its own gradients."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from hub.catalog import Checkpoint

_NEAR_THE_KINK = 1e-4


class Logits(torch.nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self.model = getattr(transformers, checkpoint.head).from_pretrained(checkpoint.repository)
        self.model.config.use_cache = False
        self.input_names = list(checkpoint.batch)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True))).logits


def export(checkpoint: Checkpoint, path: Path) -> None:
    if checkpoint.dynamo:
        sizes = {"dynamic_shapes": (tuple(checkpoint.sizes.values()),)}
    else:
        sizes = {"dynamic_axes": checkpoint.sizes}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits(checkpoint),
            tuple(map(torch.from_numpy, checkpoint.batch.values())),
            path,
            input_names=list(checkpoint.batch),
            output_names=["logits"],
            dynamo=checkpoint.dynamo,
            verbose=False,
            **sizes,
        )


def backward(
    checkpoint: Checkpoint, labels: np.ndarray, relus: list[np.ndarray]
) -> tuple[float, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """The cross-entropy, and each weight with its gradient. A tied weight is listed under each of its names."""
    module = Logits(checkpoint)
    _follow_at_kinks(module, relus)
    logits = module(*map(torch.from_numpy, checkpoint.feeds.values()))
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten())
    loss.backward()
    weights = module.named_parameters(remove_duplicate=False)
    return loss.item(), {name: (w.detach().numpy(), w.grad.numpy()) for name, w in weights if w.grad is not None}


def _follow_at_kinks(module: torch.nn.Module, relus: list[np.ndarray]) -> None:
    """Take the side of each ReLU's kink that these results took. One unit on the other moves gradients by a percent."""
    remaining = iter(relus)

    def relu(_: torch.nn.Module, inputs: tuple[torch.Tensor], own: torch.Tensor) -> torch.Tensor:
        (x,), is_active = inputs, torch.from_numpy(next(remaining) > 0)
        return torch.where(x.abs() < _NEAR_THE_KINK, x * is_active, own)

    for layer in module.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.register_forward_hook(relu)
