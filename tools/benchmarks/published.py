"""The whole models that are timed, as their makers publish them or as PyTorch exports them, each with its inputs."""

import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

EXPORTS = Path(__file__).parents[2] / "build" / "benchmark"
_ENCODER, DECODER = "Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_CACHE_NAMES = [f"{part}_{layer}" for layer in range(30) for part in ("keys", "values")]
logging.disable(logging.WARNING)  # the quantizer turns every library's log on
transformers.logging.disable_progress_bar()
_random = np.random.default_rng(0)


class Workload(NamedTuple):
    name: str
    path: Path
    feeds: dict[str, np.ndarray]
    tolerance: float = 1e-3
    """Of a result beside onnxruntime's, as a share of the largest element."""


class _Wrapped(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs: torch.Tensor) -> object:
        return self.call(self.inner, *inputs)


def _cached(name: str, write: Callable[[Path], object]) -> Path:
    if not (path := EXPORTS / f"{name}.onnx").exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        write(draft := path.with_suffix(".draft"))
        draft.replace(path)
    return path


def _export(
    name: str, build: Callable[[], torch.nn.Module], call: Callable[..., object], feeds: dict, axes: dict
) -> Path:
    def write(path: Path) -> None:
        torch.manual_seed(0)
        module, example = _Wrapped(build(), call).eval(), tuple(map(torch.from_numpy, feeds.values()))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, example, path, input_names=[*feeds], dynamic_axes=axes, dynamo=False, opset_version=18
            )

    return _cached(name, write)


def _of_one_input(name: str, build: Callable[[], torch.nn.Module], *shape: int) -> Workload:
    feeds = {"x": _random.standard_normal(shape, np.float32)}
    path = _export(name.split()[0].strip(","), build, lambda inner, x: inner(x)[0], feeds, {"x": {0: "first"}})
    return Workload(name, path, feeds)


def _tokens(file: str, *shape: int) -> tuple[Path, dict[str, np.ndarray]]:
    fills = {"input_ids": _random.integers(30000, size=shape), "attention_mask": 1, "token_type_ids": 0}
    return Path(hf_hub_download(_ENCODER, file)), {name: np.full(shape, x, np.int64) for name, x in fills.items()}


def _decode(model: torch.nn.Module, tokens: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> list:
    cache = transformers.DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        layer.lazy_initialization(*(pair := past[2 * index : 2 * index + 2]))
        layer.keys, layer.values = pair
    is_ahead = positions[:, None, :, None] < torch.arange(tokens.shape[1] + past[0].shape[2])
    mask = torch.where(is_ahead, -1e9, 0.0)
    results = [model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True).logits]
    for layer in cache.layers:
        results += [layer.keys, layer.values]
    return results


def _conversation(new: int, old: int) -> dict[str, np.ndarray]:
    cache = {name: _random.standard_normal((1, 3, old, 64), np.float32) for name in _CACHE_NAMES}
    return {"tokens": _random.integers(49152, size=(1, new)), "positions": old + np.arange(new)[None], **cache}


def _decoder() -> Path:
    def build() -> torch.nn.Module:
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        return transformers.AutoModelForCausalLM.from_pretrained(DECODER, **options)

    feeds = _conversation(2, 7)
    axes = {name: {0: "batch", **({2: "old"} if name in _CACHE_NAMES else {1: "new"})} for name in feeds}
    return _export("SmolLM2", build, _decode, feeds, axes)


def _write_in_4_bits(path: Path) -> None:
    (quantizer := MatMulNBitsQuantizer(onnx.load(_decoder()), block_size=32, is_symmetric=True)).process()
    onnx.save(quantizer.model.model, path, "protobuf")


def decoder_in_4_bits() -> Path:
    return _cached("SmolLM2-4", _write_in_4_bits)


def workloads() -> Iterator[Workload]:
    pretrained, untrained = (
        transformers.AutoModel.from_pretrained,
        transformers.MobileNetV2Config(initializer_range=0.2),
    )
    yield Workload("MiniLM, 1 x 16 tokens", *_tokens("onnx/model.onnx", 1, 16))
    yield Workload("MiniLM, 4 x 256", *_tokens("onnx/model.onnx", 4, 256))
    # Each layer rounds to bytes anew, and without VNNI onnxruntime's products saturate.
    yield Workload("MiniLM in int8, 4 x 256", *_tokens("onnx/model_quantized.onnx", 4, 256), tolerance=0.2)
    yield _of_one_input("ResNet-50", lambda: pretrained("microsoft/resnet-50"), 1, 3, 224, 224)
    yield _of_one_input("MobileNetV2", lambda: transformers.MobileNetV2Model(untrained), 1, 3, 224, 224)
    yield _of_one_input("Whisper-tiny's encoder", lambda: pretrained("openai/whisper-tiny").encoder, 1, 80, 3000)
    layers = {"num_layers": 2, "bidirectional": True}
    yield _of_one_input("LSTM, 2 layers both ways, 100 steps", lambda: torch.nn.LSTM(128, 256, **layers), 100, 1, 128)
    yield Workload("SmolLM2-135M, a prompt of 128", _decoder(), _conversation(128, 1))
    yield Workload("SmolLM2-135M, one token after 256", _decoder(), _conversation(1, 256))
    yield Workload("the same with 4-bit weights", decoder_in_4_bits(), _conversation(1, 256))
    phonemes = {"input": _random.integers(1, 100, (1, 100)), "input_lengths": np.array([100])}
    without_noise = np.array([0, 1, 0], np.float32)
    yield Workload("Piper, 100 phonemes", Path(hf_hub_download(*_VOICE)), phonemes | {"scales": without_noise})
