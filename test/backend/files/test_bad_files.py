"""A file that holds no valid model gets one line that names it and the cause."""

import pickle
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto

from support import (
    MODELS,
    SCE,
    parse,
)

MLP = MODELS / "mlp_dynamo.onnx"
READS_Y = """If(c) <then_branch = t () => (float[2,3] r) { r = Neg(s) s = Abs(y) },
                    else_branch = e () => (float[2,3] q) { q = Exp(x) }>"""


def serialized(body, opset=18):
    return parse(f"g (float[2,3] x, int64[2] t) => (float y) {{ {body} }}", opset).SerializeToString()


def with_weight(tensor):
    model = onnx.ModelProto.FromString(serialized("y = Relu(x)"))
    model.graph.initializer.append(tensor)
    return model.SerializeToString()


@pytest.mark.parametrize(
    "command", [["decompose"], ["decompose", "--target", "core"], ["grad", "--wrt", "x"]], ids=" ".join
)
@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", MLP.read_bytes()[:900], "truncated"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
        ("m.onnx", b"PK\x03\x04", "PyTorch checkpoint"),
        ("m.onnx", serialized("[n] y = Relu(ghost)"), "node 'n' (Relu) reads 'ghost'"),
        ("m.onnx", pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
        ("m.onnx", b'\x20\0\0\0\0\0\0\0{"weight": {', "safetensors"),
        ("m.onnx", b"\xef\xbb\xbf\n<html lang=en>", "web page"),
        ("m.onnx", b"Entry not found", "this is text"),
        ("m.onnx", serialized("[p] a = Add(x, y) [q] y = Relu(a)"), "cycle: 'p' (Add) needs 'q' (Relu) needs 'p'"),
        ("m.onnx", serialized("y = Relu(y)"), "cycle"),
        ("m.onnx", serialized(f"c = IsNaN(x) a = {READS_Y} y = Relu(a)"), "cycle"),
        ("m.onnx", serialized("a = Relu(x)"), "output reads 'y'"),
        ("m.onnx", serialized("y = Relu(x) y = Neg(x)"), "defined twice"),
        ("m.onnx", serialized(f"y = {SCE}(x, x)"), "'labels' is tensor(float)"),
        ("m.onnx", with_weight(TensorProto(name="w", data_type=1, dims=[2000], raw_data=b"1234")), "tensor 'w'"),
        ("m.onnx", with_weight(TensorProto(name="w", data_type=1, dims=[2000], float_data=[1])), "tensor 'w'"),
        ("m.onnx", serialized("y = Relu(x)", 99), "opset 99"),
        ("m.onnx", serialized(f'[n] y = {SCE}<reduction="avg">(x, t)'), f"node 'n' ({SCE}): reduction is 'avg'"),
        ("m.onnx", serialized(f"y = {SCE}(x, t)", 11), "computes 'y': needs opset 12"),
        ("m.onnx", serialized(f"f = Flatten(t) [n] y = {SCE}(x, f)"), "the labels have shape [2, 1]"),
        ("m.onnx", serialized("h = Relu(x) [n] y = MatMul(h, x)"), "node 'n' (MatMul): Incompatible dimensions"),
        ("m.onnx", serialized("h = Relu(x) [n] y = Conv(h, x)"), "node 'n' (Conv)"),
        ("m.onnx", serialized("h = IsNaN(x) [n] y = Add(x, h)"), "node 'n' (Add)"),
        ("m.onnx", serialized("y = Cast<to=99>(x)"), "'to' is 99"),
        ("m.onnx", serialized("y = Elu<alpha=1.0>(x)").replace(b"alpha", b"\xffalph"), "malformed"),
        ("m.onnx", serialized("y = Relu(x)").replace(b"local", b"\xffocal"), "malformed"),
        ("m.onnxtext", b"<ir_version: 8>\ng (float x) => {", "m.onnxtext:2:"),
        ("m.json", b"{", "m.json"),
        ("m.mlir", b"func.func @main_graph( {", "m.mlir:1:"),
        ("m.mlir", b"", "no function"),
        ("m.mlir", b"[" * 10_000, "m.mlir:1:101"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_gets_one_line(prism, tmp_path, command, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    status, printed, message = prism(*command, name, "-o", "out.onnx")
    assert (status, printed, message.count("\n")) == (1, "", 1)
    assert message.startswith(name) and cause in message
    assert not (tmp_path / "out.onnx").exists()


def test_an_operator_in_the_wrong_case_gets_a_suggestion(prism):
    Path("m.onnx").write_bytes(serialized("y = relu(x)"))
    for options in [], ["--target", "core"]:
        assert "did you mean 'Relu'?" in prism("decompose", "m.onnx", "-o", "out.onnx", *options)[2]
