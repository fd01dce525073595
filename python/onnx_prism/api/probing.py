"""`probe`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx_prism.io import files
from onnx_prism.toolchains import runner
from onnx_prism.toolchains.judging import Judge
from onnx_prism.toolchains.probing import MOST_RUNS, Journal, Prober
from prism_passes.errors import UsageError
from prism_passes.reading import PathLike


def probe(
    on: str | Sequence[str],
    *,
    output: PathLike | None = None,
    ops: Iterable[str] | None = None,
    runs: int = MOST_RUNS,
    python: PathLike | None = None,
    time_limit: float | None = None,
) -> str:
    """The text of a target file for the toolchain behind a runner, learned in about `runs` runs at most.

    Until `output` is written, what is known so far is kept beside it, and the next call goes on from there.
    """
    if runs < 1:
        raise UsageError(f"runs is {runs}, but must be at least 1")
    wanted = None if ops is None else [name.strip() for name in (ops.split(",") if isinstance(ops, str) else ops)]
    is_kept = output is not None and not files.is_stream(files.TARGET.check(output))
    with runner.opened(on, python, time_limit) as toolchain:
        journal = Journal(Path(f"{output}.partial") if is_kept else None)
        text = Prober(Judge(toolchain), journal, runs).target(wanted)
    if output is not None:
        files.write_bytes(output, text.encode())
    journal.discard()
    return text
