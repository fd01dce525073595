import contextlib
import shlex
import sys

import pytest

from onnx_prism.toolchains.runner import Runner
from support import planted


@pytest.fixture
def command():
    return lambda *faults: shlex.join([sys.executable, planted.__file__, ",".join(faults)])


@pytest.fixture
def chip(command, monkeypatch):
    """Like `command`, but it runs in this process, which saves a second each time. It counts its `runs`."""

    def execute(runner, folder, limit):
        command.runs += 1
        with (folder / "log").open("a") as log, contextlib.redirect_stdout(log), contextlib.suppress(Exception):
            return planted.main(runner.command[-1], *(folder / x for x in ("model.onnx", "inputs.npz", "outputs.npz")))
        return 1

    monkeypatch.setattr(Runner, "_execute", execute)
    command.runs = 0
    return command
