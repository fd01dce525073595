"""The PyTorch bridge is optional. Its own tests are in test/torch."""

import sys

import pytest

import onnx_prism


def test_the_bridge_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "onnx_prism.torch", raising=False)  # test/torch may have run in this process
    monkeypatch.delitem(vars(onnx_prism), "torch", raising=False)
    with pytest.raises(onnx_prism.Error, match=r"needs torch.*onnx-prism\[torch\]") as raised:
        _ = onnx_prism.torch
    assert isinstance(raised.value, ImportError)
