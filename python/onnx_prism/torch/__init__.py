"""Export a PyTorch module to ONNX with everything that training needs. Needs the `torch` extra."""

from importlib.util import find_spec

from prism_passes.errors import Error


class _MissingExtra(Error, ImportError):
    pass


if _missing := [name for name in ("torch", "onnxscript") if find_spec(name) is None]:
    raise _MissingExtra(f"onnx_prism.torch needs {' and '.join(_missing)}; run: pip install 'onnx-prism[torch]'")

from onnx_prism.torch.api import export  # noqa: E402

__all__ = ["export"]
