"""The kernels that whole models spend their time in, against float64."""

import platform

import numpy as np
import pytest

import onnx_prism
from onnx_prism.io.model_files import Source
from prism_passes.backend.pipeline import CompilePipeline
from support import assert_close, compiled, parse, slow_unless
from support.kernel_cases import CASES, IMAGES, SPELLED_ATTENTION


@pytest.mark.parametrize("name", CASES)
def test_a_case_reaches_its_kernels(name):
    case, program = CASES[name], Source.open(CASES[name].model()).program(freeze_defaults=True)
    CompilePipeline().run(program)
    assert {kind: sum(x.is_a(f"prism.{kind}") for x in program.walk()) for kind in case.kernels} == case.kernels


@pytest.mark.parametrize(
    "name", slow_unless(["spelled_attention", "epilogues", "images", "bytes", "4_bits", "LSTM"], CASES)
)
def test_awkward_sizes(name):
    CASES[name].check(compiled(CASES[name].model()).run)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
@pytest.mark.parametrize("name", CASES)
def test_narrower_vectors(name):
    CASES[name].check(compiled(CASES[name].model(), arch="x86-64-v2").run)


@pytest.mark.parametrize(
    "arch", slow_unless(["cascadelake", "neoverse-n1"], ["cascadelake", "skylake-avx512", "neoverse-n1", "aarch64"])
)
@pytest.mark.parametrize("name", slow_unless(["bytes"], CASES))
def test_it_compiles_for_other_processors(name, arch, recwarn):
    module = onnx_prism.compile(CASES[name].model(), arch=arch)
    assert module._module.origin.arch == arch and not recwarn.list  # a warning tells of the fallback


def test_a_nan_among_the_keys_reaches_only_its_own_head():
    feeds = SPELLED_ATTENTION.feeds(SPELLED_ATTENTION.sizes[1])
    feeds["k"][1, 96, 2, 19], feeds["mask"][0, ..., :96] = np.nan, -np.inf  # all of the first block is hidden
    actual, expected = compiled(SPELLED_ATTENTION.model()).run(feeds), SPELLED_ATTENTION.expected(feeds)
    assert np.isnan(expected[0]).any((1, 3)).tolist() == [[False] * 3, [False, False, True]]
    for each, wanted in zip(actual, expected, strict=True):
        assert_close(each, wanted, rtol=0, atol=1e-5)


def test_a_huge_pixel_costs_no_digits_outside_its_windows():
    feeds = IMAGES.feeds(IMAGES.sizes[1])
    feeds["x"][0, :, 3, 8] = 1e30
    actual, expected = compiled(IMAGES.model()).run(feeds)[0], IMAGES.expected(feeds)[0]
    actual[0, :, 2:5, 7:10] = expected[0, :, 2:5, 7:10] = 0
    assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("offset", [1, 2, 5])
def test_inputs_may_lie_anywhere(offset):
    module = compiled(parse("g (float[64,64] x) => (y, z) { y = Neg(x)  z = ReduceMax<keepdims=0>(x) }"))
    x = np.arange(4200, dtype="f4")[offset : offset + 4096].reshape(64, 64)
    y, z = module.run({"x": x})
    assert (y == -x).all() and z == x.max()
