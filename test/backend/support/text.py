"""Models as .mlir text."""

from onnx_prism.io.model_files import MLIR, Source
from prism_passes.dialect.text import print_program


def text_of(model):
    return print_program(Source.open(model).program())


def read_text(text):
    return Source.of_bytes(text.encode(), "model.mlir", MLIR).model().proto


def through_text(model):
    return read_text(text_of(model))
