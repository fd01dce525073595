"""The GPUs that are here, and IREE's own runner of modules."""

import functools
import os
from pathlib import Path

import iree._runtime_libs
import pytest

from onnx_prism.hardware import Gpu
from prism_passes.errors import Refusal

RUNNER = Path(iree._runtime_libs.__path__[0], "iree-run-module")


@functools.cache
def is_here(device):
    try:
        return bool(Gpu(device))
    except Refusal:
        assert device not in os.environ.get("REQUIRED_DEVICES", "")
        return False


def arch_here(device):
    if not is_here(device):
        pytest.skip(f"there is no {device} device")
    return os.environ.get(f"{device.upper()}_ARCH")
