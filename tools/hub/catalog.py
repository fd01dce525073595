"""The models, and a small batch for each."""

from dataclasses import dataclass

import numpy as np

RANDOM = np.random.default_rng(0)
MASK = np.array([[1] * 12, [1] * 9 + [0] * 3])
TEXT = {"input_ids": RANDOM.integers(1000, 20000, MASK.shape), "attention_mask": MASK}
TEXT_SIZES = {name: {0: "batch", 1: "sequence"} for name in TEXT}
TARGET = {"decoder_input_ids": RANDOM.integers(1000, 20000, (2, 6))}
TARGET_SIZES = {"decoder_input_ids": {0: "batch", 1: "target"}}
IMAGES = {"pixel_values": RANDOM.standard_normal((2, 3, 224, 224), np.float32)}
SOUND = {"input_features": RANDOM.standard_normal((2, 80, 3000), np.float32)}


@dataclass(frozen=True)
class Checkpoint:
    """A PyTorch model. It is exported on `batch`, and run on another size."""

    repository: str
    head: str
    batch: dict[str, np.ndarray]
    sizes: dict[str, dict[int, str]]
    dynamo: bool = True

    @property
    def feeds(self) -> dict[str, np.ndarray]:
        return {name: array[-1:] for name, array in self.batch.items()}


@dataclass(frozen=True)
class Published:
    """A model that the hub holds as ONNX."""

    repository: str
    file: str
    feeds: dict[str, np.ndarray]


Entry = Checkpoint | Published
CLASSIFIER = "AutoModelForImageClassification"
SENTENCES = TEXT | {"token_type_ids": np.zeros_like(MASK)}
MODELS: dict[str, Entry] = {
    "bert": Checkpoint("google-bert/bert-base-uncased", "AutoModelForMaskedLM", TEXT, TEXT_SIZES),
    # PyTorch's default exporter fails on T5's attention.
    "t5": Checkpoint(
        "google-t5/t5-small", "AutoModelForSeq2SeqLM", TEXT | TARGET, TEXT_SIZES | TARGET_SIZES, dynamo=False
    ),
    "vit": Checkpoint("google/vit-base-patch16-224", CLASSIFIER, IMAGES, {"pixel_values": {0: "batch"}}, dynamo=False),
    "resnet": Checkpoint(
        "microsoft/resnet-50", CLASSIFIER, IMAGES, {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    ),
    "whisper": Checkpoint(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        SOUND | TARGET,
        {"input_features": {0: "batch"}} | TARGET_SIZES,
    ),
    "minilm": Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", SENTENCES),
    "minilm_quantized": Published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", SENTENCES),
}
