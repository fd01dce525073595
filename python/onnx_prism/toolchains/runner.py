"""Asking a toolchain itself. It runs in a process of its own, because these tools crash, hang and pin old libraries."""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from onnx_prism.io import npz, saving
from onnx_prism.io.model import Model, byte_count
from prism_passes.dialect.types import FLOAT16, FLOAT32, Array, DType
from prism_passes.errors import ModelError, UsageError, first_line, printable, suggestion
from prism_passes.reading import PathLike

# The arguments of each `pip install`. Without --no-deps, rknn-toolkit2 pulls a CUDA build of PyTorch.
SHIPPED: Mapping[str, Sequence[str]] = {
    "mnn": ["MNN==3.6.1 onnx"],
    "onnx-mlir": [],
    "onnxruntime": ["onnxruntime onnx"],
    "opencv": ["opencv-python-headless==5.0.0.93 onnx"],
    "openvino": ["openvino onnx"],
    "qnn": ["onnxruntime-qnn==2.7.0 onnx"],
    "rknn": [
        "--no-deps rknn-toolkit2==2.5.0",
        "protobuf==4.25.4 psutil ruamel.yaml scipy tqdm 'opencv-python-headless<4.12' fast-histogram numpy==1.26.4"
        " onnx==1.18.0 onnxruntime torch==2.13.0 'setuptools<80'",
    ],
    "tensorrt": ["tensorrt cuda-python onnx"],
    "tract": ["tract==0.23.9 onnx"],
    "tvm": ["apache-tvm==0.27.0.post1 onnx"],
}
_FILES = "model.onnx", "inputs.npz", "outputs.npz"
_ON_TARGET, _ON_FALLBACK = 0, 3
_PRECISION = re.compile(r"^precision: (float16|float32)\s*$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LOG_PREFIX = re.compile(r"^(?:[\d:. -]{8,}|\[[^]]*\]|\S*/\S+:\d+:|[\s:>])*")
_SECONDS_FOR_ANY_MODEL, _SECONDS_FOR_A_NODE, _SECONDS_FOR_A_MEGABYTE = 60, 0.2, 5
_SECONDS_TO_IMPORT = 300
_SLOWEST_OVER_USUAL, _LEAST_SECONDS_AFTER_A_HANG = 5, 5


@dataclass(frozen=True)
class Answer:
    outputs: Mapping[str, Array] | None
    """None if the model was refused."""
    is_on_target: bool = False
    message: str = ""
    """How it ended, or the last thing that it said."""
    precision: DType = FLOAT32


class Runner:
    """Any command that follows the protocol."""

    def __init__(self, name: str, command: Sequence[str], time_limit: float | None) -> None:
        self.name, self.command, self._time_limit = name, command, time_limit
        self.runs = 0
        self._hangs, self._slowest = 0, 0.0
        """The largest share of its allowance that a run took which did end."""

    @property
    def target(self) -> str | None:
        return None

    def run(self, model: Model, feeds: Mapping[str, Array]) -> Answer:
        self.runs += 1
        with tempfile.TemporaryDirectory(prefix="onnx-prism-") as name:
            folder = Path(name)
            saving.save(model.copy(), folder / _FILES[0])
            npz.write(folder / _FILES[1], feeds)
            (folder / "log").touch()
            status, limit = self._timed(folder, _allowance(model))
            log = _COLOUR.sub("", (folder / "log").read_text(errors="replace")).replace(f"{folder}{os.sep}", "")
            lines = (_LOG_PREFIX.sub("", line) for line in reversed(_PRECISION.sub("", log).splitlines()))
            said = next((printable(first_line(line, 200)) for line in lines if line), "")
            message = _ending(status, limit) or said
            if status not in (_ON_TARGET, _ON_FALLBACK):
                return Answer(None, message=message or f"it ended with status {status}")
            try:
                outputs = npz.read(folder / _FILES[2])
            except (ModelError, UsageError):
                return Answer(None, message=f"it ended with status {status}, but wrote no arrays to its third argument")
        precision = FLOAT16 if "float16" in _PRECISION.findall(log) else FLOAT32
        return Answer(outputs, status == _ON_TARGET, message, precision)

    def _timed(self, folder: Path, allowance: float) -> tuple[int | None, float]:
        """The search for a node that hangs waits many times, so it waits only several times as long as is usual."""
        limit = self._time_limit or allowance
        if self._hangs:
            share = _SLOWEST_OVER_USUAL * self._slowest or 1 / (1 + self._hangs) ** 2
            limit = min(limit, max(share * allowance, _LEAST_SECONDS_AFTER_A_HANG))
        self._prepare()
        start = time.monotonic()
        if (status := self._execute(folder, limit)) is None:
            self._hangs += 1
        else:
            self._slowest = max(self._slowest, (time.monotonic() - start) / allowance)
        return status, limit

    def _prepare(self) -> None:
        """What is not to count as a run's time."""

    def _execute(self, folder: Path, limit: float) -> int | None:
        """The exit status, or None if the time ran out."""
        command = [*self.command, *(str(folder / name) for name in _FILES)]
        environment = os.environ | {"TMPDIR": str(folder)}  # or a crash would leave copies of the model behind
        with (folder / "log").open("ab") as log:
            process = _start(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            _stop(process)

    def close(self) -> None:
        """It may still be used again."""


class _Shipped(Runner):
    def __init__(self, name: str, python: str, time_limit: float | None) -> None:
        super().__init__(name, [python, str(Path(__file__).with_name("runners")), name.replace("-", "_")], time_limit)
        self._server: subprocess.Popen[bytes] | None = None

    @property
    def target(self) -> str:
        return self.name

    def _prepare(self) -> None:
        if self._server is not None:
            return
        with tempfile.TemporaryFile() as log:
            self._server = _start(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
            if not self._answer(_SECONDS_TO_IMPORT):
                log.seek(0)
                cause = first_line("".join(log.read().decode(errors="replace").splitlines()[-1:]), 100)
                raise UsageError(f"{self.name} does not load in {self.command[0]} ({cause}); {_how_to_get(self.name)}")

    def _execute(self, folder: Path, limit: float) -> int | None:
        assert self._server and self._server.stdin
        with suppress(BrokenPipeError):
            os.write(self._server.stdin.fileno(), os.fsencode(folder) + b"\n")
        return None if (line := self._answer(limit)) is None else int(line or -signal.SIGKILL)

    def _answer(self, limit: float) -> bytes | None:
        """None if the time ran out, and empty if the process is gone."""
        assert self._server and self._server.stdout
        line = self._server.stdout.readline() if select.select([self._server.stdout], [], [], limit)[0] else None
        if not line:
            self.close()
        return line

    def close(self) -> None:
        if self._server is not None:
            _stop(self._server)
            self._server = None


@contextmanager
def opened(on: str | Sequence[str], python: PathLike | None, time_limit: float | None) -> Iterator[Runner]:
    """`on` is a shipped name, or a command, which is split as a shell splits words but given to no shell."""
    if time_limit is not None and not time_limit > 0:
        raise UsageError(f"the time limit is {time_limit}, but must be more than 0 seconds")
    if isinstance(on, str) and on in SHIPPED:
        runner: Runner = _Shipped(on, sys.executable if python is None else _interpreter(python), time_limit)
    elif python is not None:
        raise UsageError("--python is for a shipped runner; a command names its own interpreter")
    else:
        runner = Runner("the toolchain", _command(on), time_limit)
    try:
        yield runner
    finally:
        runner.close()


def _interpreter(python: PathLike) -> str:
    """An environment's folder stands for its interpreter."""
    if found := shutil.which(Path(python, "bin", "python") if os.path.isdir(python) else python):
        return os.path.abspath(found)
    raise UsageError(f"there is no interpreter '{python}'; give --python one such as ENV/bin/python")


def _command(on: str | Sequence[str]) -> list[str]:
    try:
        words = shlex.split(on) if isinstance(on, str) else list(map(os.fspath, on))
    except ValueError as error:
        raise UsageError(f"cannot split the runner's command into words: {str(error).lower()}") from None
    if words and shutil.which(words[0]):
        return words
    first = next(iter(words), "")
    if os.path.isfile(first):
        raise UsageError(f"cannot run '{first}'; put its interpreter in front, as in --on 'python {first}'")
    hint = suggestion(first, SHIPPED) or "."
    raise UsageError(f"there is no runner or program '{first}'{hint} Give a command, or one of {', '.join(SHIPPED)}")


def _how_to_get(name: str) -> str:
    if not SHIPPED[name]:
        return f"build {name} as its own manual says, and put it on the PATH"
    steps = [f"python3 -m venv {name}-env", *(f"{name}-env/bin/pip install {each}" for each in SHIPPED[name])]
    return f"run `{' && '.join(steps)}`, and add --python {name}-env/bin/python"


def _allowance(model: Model) -> float:
    megabytes, nodes = sum(map(byte_count, model.tensors())) / 1e6, len(model.proto.graph.node)
    return _SECONDS_FOR_ANY_MODEL + _SECONDS_FOR_A_NODE * nodes + _SECONDS_FOR_A_MEGABYTE * megabytes


def _ending(status: int | None, limit: float) -> str:
    if status is None:
        return f"it did not end within {limit:.3g} s (--time-limit allows more)"
    return f"it crashed ({signal.strsignal(-status)})" if status < 0 else ""


def _start(command: Sequence[str], **streams: object) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, start_new_session=True, **streams)  # type: ignore[call-overload, no-any-return]
    except OSError as error:
        raise UsageError(f"cannot run '{command[0]}': {error.strerror}; put its interpreter in front") from None


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """With all that it has started."""
    with process, suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
