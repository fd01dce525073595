"""Where the tests' files are."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
MODELS = ROOT / "test" / "models"
ONNX_MLIR_TEXT = ROOT / "test" / "onnx-mlir-text"
FORMATS = (
    ROOT / "test" / "formats"
)  # files as the first version of each stored format wrote them; never write them anew
