"""Decompose ONNX operators, check that the numbers are the same, and compile ahead of time.

The names in `__all__` are the public interface. Everything else, and all of `prism_passes`, may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from prism_passes.errors import Error

if TYPE_CHECKING:
    from onnx_prism import backend, rules
    from onnx_prism.api.compiling import compile
    from onnx_prism.api.gradients import attach_loss, grad
    from onnx_prism.api.probing import probe
    from onnx_prism.api.profiling import profile
    from onnx_prism.api.results import save, verify
    from onnx_prism.api.rewriting import check, decompose
    from onnx_prism.runtime import Compiled, load
    from onnx_prism.training.checker import check_grad
    from onnx_prism.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Compiled",
    "Error",
    "Trainer",
    "attach_loss",
    "backend",
    "check",
    "check_grad",
    "compile",
    "decompose",
    "grad",
    "load",
    "probe",
    "profile",
    "rules",
    "save",
    "verify",
]

_HOMES = {
    **dict.fromkeys(("Compiled", "load"), "runtime"),
    **dict.fromkeys(("check", "decompose"), "api.rewriting"),
    **dict.fromkeys(("save", "verify"), "api.results"),
    "compile": "api.compiling",
    "probe": "api.probing",
    "profile": "api.profiling",
    **dict.fromkeys(("attach_loss", "grad"), "api.gradients"),
    "check_grad": "training.checker",
    "Trainer": "training.trainer",
}


def __getattr__(name: str) -> Any:
    """Import on first use: `--help` needs none of it, and running a module needs no compiler."""
    if name in ("backend", "rules", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
