"""OpenCV's dnn module."""

from typing import Any

import cv2

PRECISION = "float32"


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    network = cv2.dnn.readNetFromONNX(model)
    for name, array in feeds.items():
        network.setInput(array, name)
    return list(network.forward(outputs)), True
