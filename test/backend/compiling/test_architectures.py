"""Modules for other processors, run here or under QEMU. AARCH64_RUNNER is the command for an ARM iree-run-module."""

import os
import platform
import shlex
import shutil
import subprocess

import numpy as np
import pytest

import onnx_prism
from prism_passes.backend.codegen.expressions import Element
from prism_passes.backend.codegen.workgroup import AVX2, AVX512, NEON, SSE
from prism_passes.backend.iree.devices import device_named
from support import assert_close, compiled, loss_model, slow_unless
from support.devices import RUNNER
from support.exports import assert_same_gradient, check_gradients, differentiated, recorded, with_prefix
from support.kernel_cases import CASES

LOSS = loss_model(["N", 4])
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


@pytest.mark.parametrize(
    ("arch", "processor", "instruction"),
    [
        ("x86-64-v2", SSE, "sse4.2"),
        ("x86-64-v3", AVX2, "fma"),
        ("x86-64-v4", AVX512, "avx512bw"),
        ("znver3", AVX2, "avx2"),
        ("neoverse-n1", NEON, "dotprod"),
    ],
)
def test_an_architecture_picks_its_kernels(arch, processor, instruction):
    device = device_named("cpu", arch)
    assert device.processor == processor and instruction in device.instructions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "skylak"}, "did you mean 'skylake'"),
        ({"arch": "sm_80"}, "try x86-64-v2"),
        ({"arch": "a b"}, "not the name of an architecture"),
        ({"device": "tpu"}, "choose from cpu, cuda"),
    ],
)
def test_unknown_names(options, message):
    with pytest.raises(onnx_prism.Error, match=message):
        onnx_prism.compile(LOSS, **options)


@on_x86
@pytest.mark.parametrize("arch", ["x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize("name", slow_unless(["mlp_legacy"], ["mlp_legacy", "gpt2_dynamo"]))
def test_narrower_vectors(name, arch):
    if not set(device_named("cpu", arch).instructions) <= set(device_named().instructions):
        pytest.skip(f"this processor is older than {arch}")
    check_gradients(name, arch=arch)


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@on_x86
@pytest.mark.parametrize(("emulated", "printed"), [("Haswell", "f32=1.38629"), ("Nehalem", "it needs avx, which this")])
def test_a_module_checks_the_processor_under_any_runtime(emulated, printed, tmp_path):
    compiled(LOSS, arch="x86-64-v3").save(tmp_path / "m.vmfb")
    arguments = ["--module=m.vmfb", "--function=main", "--input=1x4xf32=0", "--input=1xi64=2"]
    command = ["qemu-x86_64", "-cpu", emulated, RUNNER, *arguments]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert printed in finished.stdout + finished.stderr


@on_x86
@pytest.mark.parametrize(
    ("arch", "message"),
    [("aarch64", "for an aarch64 processor, and this is x86-64"), ("sapphirerapids", "it needs avx")],
)
def test_loading_on_the_wrong_processor(arch, message, tmp_path):
    if "avx512fp16" in device_named().instructions and arch != "aarch64":
        pytest.skip("this processor has every instruction")
    compiled(LOSS, arch=arch).save(tmp_path / "m.vmfb")
    with pytest.raises(onnx_prism.Error, match=rf"m\.vmfb.*{message}"):
        onnx_prism.load(tmp_path / "m.vmfb")
    with pytest.raises(onnx_prism.Error, match=message):
        compiled(LOSS, arch=arch).run({"x": np.zeros((1, 4), "f4"), "t": np.array([0])})


def run_on_arm(module, feeds, folder):
    module.save(folder / "m.vmfb")
    arguments = ["--module=m.vmfb", "--function=main"]
    for index, name in enumerate(module.input_names):
        (array := feeds[name]).tofile(folder / f"in{index}.bin")
        arguments.append(
            f"--input={'x'.join([*map(str, array.shape), Element.of(array.dtype).spelling])}=@in{index}.bin"
        )
    arguments += [f"--output=@out{index}.npy" for index in range(len(module.output_names))]
    subprocess.run([*shlex.split(os.environ["AARCH64_RUNNER"]), *arguments], cwd=folder, check=True)
    return [np.load(folder / f"out{index}.npy") for index in range(len(module.output_names))]


on_arm = pytest.mark.skipif("AARCH64_RUNNER" not in os.environ, reason="needs AARCH64_RUNNER")


@pytest.mark.slow
@on_arm
@pytest.mark.parametrize(("name", "arch"), [("gpt2_dynamo", "aarch64"), ("seg_dynamo", "neoverse-n1")])
def test_neon(name, arch, tmp_path):
    arrays, module = recorded(name), onnx_prism.compile(differentiated(name), arch=arch)
    results = dict(zip(module.output_names, run_on_arm(module, arrays, tmp_path), strict=True))
    assert_close(results["loss"], arrays["loss"], rtol=2e-6)
    for weight, expected in with_prefix(arrays, "grad:").items():
        assert_same_gradient(results[f"{weight}_grad"], expected)


@pytest.mark.slow
@on_arm
@pytest.mark.parametrize(("name", "arch"), [*((name, "neoverse-n1") for name in CASES), ("bytes", "aarch64")])
def test_the_kernels_of_whole_models_on_neon(name, arch, tmp_path):
    module = onnx_prism.compile(CASES[name].model(), arch=arch)
    CASES[name].check(lambda feeds: run_on_arm(module, feeds, tmp_path))
