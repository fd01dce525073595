import gc
import os

import pytest

from onnx_prism.cli.main import main

pytest.register_assert_rewrite("support")
os.environ["ONNX_PRISM_TRACEBACK"] = "1"  # a bug must not pass for a refusal


@pytest.fixture
def prism(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True, scope="module")
def _drop_modules():
    """A caught error can keep a Vulkan module alive, and its busy thread would slow every later test."""
    yield
    gc.collect()
