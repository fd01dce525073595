"""Large initializers stay in the model's file until they are needed, and nothing shows that they did."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_prism
from onnx_prism.io import saving
from onnx_prism.io.model_files import Source
from support import parse


@pytest.fixture
def model(prism):
    made = parse("g (float[n, 200] x) => (float[n, 200] y) { a = MatMul(x, w) b = Softsign(a) y = MatMul(b, v) }")
    random = np.random.default_rng(0)
    made.graph.initializer.extend(numpy_helper.from_array(random.random((200, 200), "f4"), name) for name in "wv")
    made.graph.initializer[0].doc_string = "after the data"
    onnx.save(made, "m.onnx")
    return made


def test_they_are_not_read(model):
    opened = Source.open("m.onnx", in_place=True).model()
    assert opened.proto.ByteSize() < 1000
    for left, whole in zip(opened.tensors(), model.graph.initializer, strict=True):
        np.testing.assert_array_equal(opened.array(left), numpy_helper.to_array(whole))


@pytest.mark.parametrize("output", ["out.onnx", "m.onnx", "out.onnxtext", "out.mlir"])
def test_the_same_bytes_are_written(prism, model, output):
    expected = Path("expected").with_suffix(Path(output).suffix)
    onnx_prism.save(onnx_prism.decompose(model, ops=["Softsign"]), expected)
    assert prism("decompose", "m.onnx", "--ops", "Softsign", "-o", output, "--verify").status == 0
    assert Path(output).read_text("latin-1").replace("m.onnx", "model") == expected.read_text("latin-1")
    assert not list(Path().glob("*.data"))


def test_too_many_for_one_file_get_a_data_file(prism, model, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_EMBEDDED_BYTES", 200_000)
    assert prism("decompose", "m.onnx", "-o", "out.onnx").status == 0
    Path("m.onnx").unlink()
    assert Path("out.onnx").stat().st_size < 1000
    assert [x.raw_data for x in onnx.load("out.onnx").graph.initializer] == [
        x.raw_data for x in model.graph.initializer
    ]


def test_through_a_link(prism, model):
    Path("links").mkdir()
    Path("links/m.onnx").symlink_to(Path("m.onnx").resolve())
    status, printed, _ = prism("verify", "links/m.onnx", "m.onnx")
    assert status == 0 and "reference" not in printed


def test_a_truncated_file_is_named(prism, model):
    Path("m.onnx").write_bytes(model.SerializeToString()[:200_000])
    assert "truncated" in prism("decompose", "m.onnx", "-o", "out.onnx").said
