"""Modules as files: what they record, their parameter archives, the memory that they take, and builds."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_prism
from onnx_prism.io import module_files
from prism_passes.backend.iree import compiler
from support import ROOT, assert_close, compiled, declare, loss_model, model_of, parse
from support.devices import RUNNER, arch_here

LOSS = loss_model(["N", 4])
CLASSIFIER = ROOT / "examples" / "classifier.onnxtext"


def run_stock(folder, *arguments):
    return subprocess.check_output([RUNNER, "--module=m.vmfb", "--function=main", *arguments], cwd=folder, text=True)


def test_a_module_runs_under_irees_own_runner(tmp_path):
    compiled(LOSS).save(tmp_path / "m.vmfb")
    assert "f32=1.38629" in run_stock(tmp_path, "--input=1x4xf32=0", "--input=1xi64=2")


def test_a_module_without_native_code_may_be_the_first_in_its_process(tmp_path):
    compiled(parse("g (float[N] x) => (y) { y = Identity(x) }")).save(tmp_path / "m.vmfb")
    assert "2xf32=7 7" in run_stock(tmp_path, "--input=2xf32=7")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "compile the model again"),
        (lambda data: data[: len(data) // 3], "compile the model again"),
        (lambda data: LOSS.SerializeToString(), "compile the model again"),
        (lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:], "damaged"),
        (lambda data: data.replace(b'"device": "cpu"', b'"device": "gpu"'), "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_modules(damage, message, tmp_path):
    path = tmp_path / "m.vmfb"
    compiled(LOSS).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(onnx_prism.Error, match=rf"m\.vmfb.*{message}"):
        onnx_prism.load(path)


def test_a_later_format(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module_files, "FORMAT_VERSION", 9)
        compiled(LOSS).save(tmp_path / "m.vmfb")
    with pytest.raises(onnx_prism.Error, match="newer onnx-prism wrote this module, in format 9, and this one reads 1"):
        onnx_prism.load(tmp_path / "m.vmfb")


def test_another_version_of_iree(tmp_path):
    module, path = compiled(LOSS)._module, tmp_path / "m.vmfb"
    module = replace(module, origin=replace(module.origin, iree_version="2.0.0"))
    module_files.write(module, path)
    assert onnx_prism.load(path).input_names == ["x", "t"]
    module_files.write(replace(module, code=module.code[:4000]), path)
    with pytest.raises(onnx_prism.Error, match=r"IREE 2\.0\.0 compiled this, and IREE 3\.\S+ cannot load it"):
        onnx_prism.load(path)


def test_the_lowered_ir(prism):
    status, text, _ = prism("compile", CLASSIFIER, "--emit", "linalg")
    assert status == 0 and "func.func @main" in text and "flow.dispatch @kernels::@cross_entropy" in text
    assert prism("compile", CLASSIFIER, "--emit", "linalg", "--device", "cuda", "-o", "ir.mlir")[0] == 0
    with open("ir.mlir") as file:
        assert "linalg.generic" in (text := file.read()) and "flow.dispatch" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", CLASSIFIER], "needs -o"),
        (["compile", CLASSIFIER, "--emit", "linalg", "--verify"], "no module to verify"),
        (["run", "m.vmfb", "--device", "vulkan"], "are for a model"),
    ],
)
def test_options_that_do_not_fit(arguments, message, prism):
    status, _, error = prism(*arguments)
    assert status == 2 and message in error


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_parameter_archives(device, tmp_path, monkeypatch):
    weights = {"a": np.arange(1025, dtype="f4"), "b": np.full(1025, 0.5, "f4"), "odd": np.arange(1025) % 2 == 1}
    nodes = [helper.make_node("Mul", ["x", "a"], ["scaled"]), helper.make_node("Where", ["odd", "scaled", "b"], ["y"])]
    model = model_of(nodes, [declare("x", "f4", [])], [declare("y", "f4", [1025])], constants=weights)
    monkeypatch.setattr(compiler, "LARGEST_EMBEDDED_BYTES", 0)
    module = onnx_prism.compile(model, device=device, arch=None if device == "cpu" else arch_here(device))
    module.save(tmp_path / "m.vmfb")
    loaded = onnx_prism.load(tmp_path / "m.vmfb")
    loaded.save(tmp_path / "m.vmfb")
    for each in module, loaded:
        assert each.run({"x": np.float32(2)})[0].tolist() == np.where(weights["odd"], 2 * weights["a"], 0.5).tolist()
    driver = f"--device={'local-task' if device == 'cpu' else device}"
    assert "=0.5 2 0.5 6 " in run_stock(tmp_path, driver, "--parameters=model=m.vmfb.irpa", "--input=f32=2")

    archive = tmp_path / "m.vmfb.irpa"
    contents = archive.read_bytes()
    archive.unlink()
    with pytest.raises(onnx_prism.Error, match=r"its weights belong in .*m\.vmfb\.irpa"):
        onnx_prism.load(tmp_path / "m.vmfb")
    for wrong in b"", contents[:-100] + b"\1" * 100:
        archive.write_bytes(wrong)
        with pytest.raises(onnx_prism.Error, match="damaged, or holds another module's weights"):
            onnx_prism.load(tmp_path / "m.vmfb")


def write_layers(folder, count, size):
    """Layer n rotates its input by n + 1 places, so any weight that is misplaced shows."""
    nodes = [helper.make_node("Gemm", [f"x{n}", f"w{n}"], [f"x{n + 1}"], transB=1) for n in range(count)]
    model = model_of(nodes, [declare("x0", "f4", ["N", size])], [declare(f"x{count}", "f4", ["N", size])])
    with open(folder / "weights", "wb") as file:
        for n in range(count):
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[size, size])
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", "weights"), ("offset", file.tell()):
                tensor.external_data.add(key=key, value=str(value))
            np.roll(np.eye(size, dtype="f4"), n + 1, axis=0).tofile(file)
    onnx.save(model, folder / "m.onnx")


def peak_bytes(folder, *arguments):
    """Of the command plus that of its largest child, which is no less than their peak together."""
    program = """
import re, resource, sys
from onnx_prism.cli.main import main
assert main(sys.argv[1:]) == 0
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(own + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
    return 1024 * int(subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=folder))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("count", "has_archive"), [(12, False), (35, True)])
def test_large_models(count, has_archive, tmp_path):
    size = 4096
    weight_bytes, x = count * size * size * 4, np.arange(2 * size, dtype="f4").reshape(2, size)
    try:
        write_layers(tmp_path, count, size)
        np.savez(tmp_path / "in.npz", x0=x)
        np.save(tmp_path / "in.npy", x)
        assert peak_bytes(tmp_path, "compile", "m.onnx", "-o", "m.vmfb") < 2 * weight_bytes + 2**29
        assert (tmp_path / "m.vmfb.irpa").exists() == has_archive
        assert peak_bytes(tmp_path, "run", "m.vmfb", "--inputs", "in.npz", "-o", "out.npz") < 1.5 * weight_bytes
        run_stock(tmp_path, *["--parameters=model=m.vmfb.irpa"] * has_archive, "--input=@in.npy", "--output=@out.npy")
        with np.load(tmp_path / "out.npz") as results:
            for result in results[f"x{count}"], np.load(tmp_path / "out.npy"):
                assert_close(result, np.roll(x, count * (count + 1) // 2, axis=1), rtol=0)
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cmake_example(tmp_path):
    examples, build = shutil.copytree(ROOT / "examples", tmp_path / "two words"), tmp_path / "build"
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}

    def run(*command):
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    for command in ["cmake", "-S", examples / "cmake", "-B", build], ["cmake", "--build", build]:
        assert (finished := run(*command)).returncode == 0, finished.stderr
    assert "100% tests passed" in run("ctest", "--test-dir", build).stdout
    assert "Compiling" not in run("cmake", "--build", build).stdout
    (examples / "classifier.onnxtext").write_text("no longer a model")
    failed = run("cmake", "--build", build)
    assert failed.returncode != 0 and "classifier.onnxtext:1:" in failed.stdout + failed.stderr
