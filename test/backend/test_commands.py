"""`onnx-prism` as a user runs it: files, formats, messages and exit statuses."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.cli.main import main
from support import BFLOAT16, MODELS, SCE, assert_close, loss_model, operators_in, parse, run_onnxruntime

MLP = MODELS / "mlp_dynamo.onnx"
RECORDED = dict(np.load(MODELS / "mlp_dynamo.npz"))


@pytest.fixture
def prism(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def check_mlp(model):
    assert SCE not in operators_in(model)
    assert_close(
        run_onnxruntime(model, {name: RECORDED[name] for name in ("x", "labels")})[0], RECORDED["loss"], rtol=1e-6
    )


def test_decompose_compile_run(prism):
    assert prism("decompose", MLP, "-o", "plain.onnx", "--verify")[0] == 0
    assert prism("compile", "plain.onnx", "-o", "plain.vmfb", "--verify")[0] == 0
    assert prism("verify", MLP, "plain.vmfb")[0] == 0
    assert prism("run", "plain.vmfb", "--inputs", MLP.with_suffix(".npz"), "-o", "out.npz")[0] == 0
    assert_close(np.load("out.npz")["loss"], RECORDED["loss"], rtol=1e-6)
    status, printed, _ = prism("run", "plain.vmfb", "--inputs", MLP.with_suffix(".npz"))
    assert status == 0
    assert_close(float(printed.split()[-1]), RECORDED["loss"], rtol=1e-6)

    np.savez("stray.npz", x=RECORDED["x"], labels=RECORDED["labels"] + 5)
    status, _, message = prism("run", "plain.vmfb", "--inputs", "stray.npz")
    assert status == 1 and message.startswith("plain.vmfb: error: node") and "outside the classes" in message


def test_an_input_that_became_a_constant_is_not_silently_ignored(prism):
    onnx.save(parse("g (float[1] x, float[1] w = {1}) => (float[1] y) { y = Mul(x, w) }"), "m.onnx")
    np.savez("in.npz", x=np.ones(1, "f4"), w=np.full(1, 5, "f4"))
    status, _, message = prism("run", "m.onnx", "--inputs", "in.npz")
    assert status == 1 and "'w' was compiled as its default" in message
    status, _, message = prism("decompose", "m.onnx", "-o", "m.mlir")
    assert status == 0 and "warning: input 'w'" in message


def test_bfloat16_in_npz_files(prism):
    onnx.save(loss_model([1, 4], BFLOAT16), "half.onnx")
    np.savez("in.npz", x=np.zeros((1, 4), BFLOAT16), t=np.array([0]))
    assert prism("run", "half.onnx", "--inputs", "in.npz", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["loss"].view(BFLOAT16) == np.array(np.log(4), BFLOAT16)


@pytest.mark.parametrize("name", ["m.mlir", "m.onnxtext", "m.json", "m.textproto", "with space.ONNX"])
def test_the_extension_picks_the_format(prism, name):
    assert prism("decompose", MLP, "-o", name, "--ops", "Gemm")[0] == 0
    assert prism("decompose", name, "-o", "out.onnx", "--verify")[0] == 0
    check_mlp(onnx.load("out.onnx"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.mlir", "m.onnxtext"])
def test_text_as_windows_saves_it(prism, tmp_path, name, encoding):
    prism("decompose", MLP, "-o", name, "--ops", "Gemm")
    (tmp_path / name).write_bytes((tmp_path / name).read_text().replace("\n", "\r\n").encode(encoding))
    check_mlp(onnx_prism.decompose(name))


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_follows_the_model(prism, tmp_path, one_file):
    (tmp_path / "in").mkdir()
    options = {"location": "weights.bin", "size_threshold": 0, "all_tensors_to_one_file": one_file}
    onnx.save(onnx.load(MLP), "in/m.onnx", save_as_external_data=True, **options)
    check_mlp(onnx_prism.decompose("in/m.onnx"))
    assert prism("compile", "in/m.onnx", "-o", "m.vmfb", "--verify")[0] == 0
    assert prism("decompose", "in/m.onnx", "-o", "out.onnx", "--verify")[0] == 0
    shutil.rmtree("in")
    size = (tmp_path / "out.onnx.data").stat().st_size
    assert prism("decompose", "out.onnx", "-o", "out.onnx", "--ops", "Gemm", "--verify")[0] == 0
    assert (tmp_path / "out.onnx.data").stat().st_size == size
    check_mlp(onnx.load("out.onnx"))


@pytest.mark.parametrize(
    ("location", "problem"), [("gone.bin", "missing"), ("short.bin", "too short"), ("../w", "outside")]
)
def test_bad_external_data(prism, tmp_path, location, problem):
    onnx.save(onnx.load(MLP), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "short.bin").write_bytes(b"1234")
    model = onnx.load("m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    status, _, message = prism("decompose", "m.onnx", "-o", "out.onnx")
    assert status == 1 and problem in message
    assert not list(tmp_path.glob("*out.onnx*"))


@pytest.mark.parametrize(
    "command", [["decompose", "-o", "out.onnx"], ["compile", "-o", "out.vmfb"]], ids=lambda c: c[0]
)
def test_a_failed_verification_writes_nothing(prism, tmp_path, command):
    onnx.save(loss_model([1, 3]), "m.onnx")
    # onnxruntime counts a negative label from the end; we do not.
    np.savez("in.npz", x=np.ones((1, 3), "f4"), t=np.array([-1]))
    (tmp_path / command[-1]).write_text("earlier")
    status, _, message = prism(*command, "m.onnx", "--verify", "--inputs", "in.npz")
    assert status == 1 and "results differ" in message
    assert (tmp_path / command[-1]).read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 3


def serialized(body, opset=18):
    return parse(f"g (float[2,3] x, int64[2] t) => (float y) {{ {body} }}", opset).SerializeToString()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", MLP.read_bytes()[:900], "truncated"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
        ("m.onnx", b"PK\x03\x04", "PyTorch checkpoint"),
        ("m.onnx", serialized("[n] y = Relu(ghost)"), "node 'n' (Relu) reads 'ghost'"),
        ("m.onnx", serialized("y = Relu(x)", 99), "opset 99"),
        ("m.onnx", serialized(f'[n] y = {SCE}<reduction="avg">(x, t)'), f"node 'n' ({SCE}): reduction is 'avg'"),
        ("m.onnx", serialized(f"y = {SCE}(x, t)", 11), "computes 'y': needs opset 12"),
        ("m.onnx", serialized(f"f = Flatten(t) [n] y = {SCE}(x, f)"), "the labels have shape [2, 1]"),
        ("m.onnx", serialized("y = Cast<to=99>(x)"), "'to' is 99"),
        ("m.onnx", serialized("y = Elu<alpha=1.0>(x)").replace(b"alpha", b"\xffalph"), "malformed"),
        ("m.onnx", serialized("y = Relu(x)").replace(b"local", b"\xffocal"), "malformed"),
        ("m.onnxtext", b"<ir_version: 8>\ng (float x) => {", "m.onnxtext:2:"),
        ("m.json", b"{", "m.json"),
        ("m.mlir", b"func.func @main_graph( {", "m.mlir:1:"),
        ("m.mlir", b"", "functions"),
        ("m.mlir", b"[" * 10_000, "m.mlir:1:101"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_gets_one_line(prism, tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    status, printed, message = prism("decompose", name, "-o", "out.onnx")
    assert (status, printed, message.count("\n")) == (1, "", 1)
    assert message.startswith(name) and cause in message
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["decompose", MLP], "required"),
        (["decompose", "absent.onnx", "-o", "out.onnx"], "cannot read absent.onnx"),
        (["decompose", MLP, "-o", "absent/out.onnx"], "folder does not exist"),
        (["decompose", MLP, "-o", "."], "cannot write"),
        (["decompose", MLP, "-o", "out.onnx", "--ops", "gemm"], "did you mean 'Gemm'"),
        (["decompose", MLP, "-o", "out.onnx", "--loss-form", "dense"], "invalid choice"),
        (["decompose", MLP, "-o", "out.onnx", "--rtol", "1"], "need --verify"),
        (["verify", MLP, MLP, "--rtol", "nan"], "not a number"),
        (["compile", MLP, "-o", "out.onnx"], ".vmfb"),
    ],
)
def test_a_bad_command_line_exits_with_2(prism, arguments, cause):
    status, _, message = prism(*arguments)
    assert status == 2 and cause in message


def test_help_imports_nothing_heavy():
    program = "import sys, onnx_prism.cli.main, onnx_prism.cli.opt; print({'numpy', 'onnx', 'iree'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
