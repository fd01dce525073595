"""An output's name tells its contents, and it never replaces an input of another kind."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.cli import opt
from onnx_prism.io import npz
from support import parse, run_onnxruntime


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture
def inputs(prism):
    model = parse("g (float[2] x) => (float y) { p = Mul(x, w) y = ReduceSum<keepdims = 0>(p) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"))
    onnx_prism.save(model, "m.mlir")
    for name in "m.onnx", "bare", "out.vmfb.irpa", "out.onnx.data.interim":
        onnx.save(model, name)
    onnx.save(model, "big.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.savez("i.npz", x=np.ones(2, "f4"))
    for name in "arrays", "out.onnx.data":
        shutil.copy("i.npz", name)
    Path("base").write_text('extends = "core"')
    Path("t.toml").write_text('extends = "base"')
    Path("real.npz").write_bytes(Path("m.onnx").read_bytes())
    Path("link.onnx").symlink_to("real.npz")


@pytest.mark.parametrize(
    "command",
    [
        *(f"run m.onnx --inputs i.npz -o {name}" for name in ("m.onnx", "out.npy", "out.json", "out.dat")),
        "run big.onnx --inputs i.npz -o weights",
        "run link.onnx --inputs i.npz -o real.npz",
        "run bare --inputs i.npz -o ./bare",
        *(f"compile m.onnx -o {name}" for name in ("x.so", "libx.so.1", "x.npz", "m.onnx")),
        "compile bare -o bare",
        "compile big.onnx -o weights",
        "compile out.vmfb.irpa -o out.vmfb",
        "compile m.onnx --verify --inputs arrays -o arrays",
        *(f"compile m.mlir --emit linalg -o {name}" for name in ("m.mlir", "x.onnx", "x.vmfb")),
        *(f"decompose m.onnx -o {name}" for name in ("x.so", "i.npz", "x.tflite", "x.txt")),
        *(f"decompose m.onnx --target t.toml -o {name}" for name in ("t.toml", "base")),
        "decompose m.onnx --verify --inputs arrays -o arrays",
        "decompose big.onnx --verify --inputs out.onnx.data -o out.onnx",
        "decompose out.onnx.data.interim -o out.onnx",
        "grad m.onnx -o i.npz",
        "grad big.onnx -o weights",
        *(f"grad {name} --optimizer sgd -o {name}" for name in ("m.onnx", "big.onnx")),
        "opt m.mlir --mlir-elide-elementsattrs-if-larger=1 -o m.mlir",
        *("opt m.onnx -o m.onnx", "opt bare -o bare", "opt big.onnx -o weights", "opt m.mlir -o x.onnxtext"),
    ],
)
def test_a_wrong_output_is_refused_and_nothing_changes(prism, inputs, command):
    before, words = contents(), command.split()
    assert (opt.main(words[1:]) if words[0] == "opt" else prism(*words)[0]) == 2
    assert contents() == before


def test_the_functions_refuse_too(inputs):
    before = contents()
    with pytest.raises(onnx_prism.Error, match=r"extension \.vmfb"):
        onnx_prism.compile("m.onnx").save("m.onnx")
    with pytest.raises(onnx_prism.Error, match=r"extension \.onnx"):
        onnx_prism.save("m.onnx", "i.npz")
    assert contents() == before


@pytest.mark.parametrize("kind", ["FLOAT8E5M2", "FLOAT8E4M3FN", "INT4"])
def test_arrays_of_types_that_numpy_lacks_keep_their_values(kind, tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    npz.write(tmp_path / "y.npz", {"y": np.array([-7, 0, 3]).astype(dtype)})
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [-7, 0, 3]


def test_a_model_may_replace_itself_and_have_a_name_of_no_meaning(prism, inputs):
    for name in "m.onnx", "m.bin", "m.onnx.v2", "bare":
        assert prism("decompose", "m.onnx", "-o", name)[0] == 0
        assert run_onnxruntime(onnx.load(name), {"x": np.ones(2, "f4")}) == [2]
    assert opt.main(["m.mlir", "-o", "m.mlir"]) == 0
