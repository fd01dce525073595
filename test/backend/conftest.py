import gc
import os
from typing import NamedTuple

import pytest

import onnx_prism.rules  # noqa: F401  (registers the project's own, before a fixture sets the registries aside)
from onnx_prism.cli.main import main
from prism_passes.autodiff import losses
from prism_passes.rewrite import rule

pytest.register_assert_rewrite("support")
os.environ["ONNX_PRISM_TRACEBACK"] = "1"  # a bug must not pass for a refusal


class Finished(NamedTuple):
    status: int
    printed: str  # on stdout
    said: str  # on stderr


@pytest.fixture
def prism(tmp_path, monkeypatch, capsys):
    """Runs the command, in a folder that starts empty."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capsys.readouterr())

    return run


@pytest.fixture
def own_rules(monkeypatch):
    """The decompositions, gradients and losses that a test registers are forgotten after it."""
    monkeypatch.setattr(rule, "_RULES", {kind: list(rules) for kind, rules in rule._RULES.items()})
    monkeypatch.setattr(rule, "_GRADIENTS", dict(rule._GRADIENTS))
    monkeypatch.setattr(losses, "_LOSSES", dict(losses._LOSSES))


@pytest.fixture
def no_rules(monkeypatch):
    """There are no decompositions but those that the test registers."""
    monkeypatch.setattr(rule, "_RULES", {})


@pytest.fixture(autouse=True, scope="module")
def _drop_modules():
    """A caught error can keep a Vulkan module alive, and its busy thread would slow every later test."""
    yield
    gc.collect()
