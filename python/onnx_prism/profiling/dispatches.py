"""Timing each dispatch with IREE's own tools, and tracing it back to the model's nodes."""

import json
import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from iree import _runtime_libs

from onnx_prism.hardware import thread_flag
from onnx_prism.io.module_files import RECOMPILE, archive_of
from onnx_prism.runtime import Compiled
from prism_passes import module_format
from prism_passes.analysis import dims
from prism_passes.backend.codegen.expressions import Element
from prism_passes.dialect.types import Array
from prism_passes.errors import ModelError, first_line

_FUNCTIONS: dict[str, Any] = {"broadcast": lambda *sizes: min(sizes) and max(sizes), "wrapped": int}


@dataclass(frozen=True)
class Dispatched:
    """All that ran for one node, or for several that IREE fused, in one call."""

    nodes: list[str]
    operators: list[str]
    seconds: float
    """Of all threads together."""
    multiply_adds: float
    bytes: float
    """This and the above are NaN where the data decide."""


def measure(module: Compiled, path: Path, feeds: Mapping[str, Array], calls: int, folder: Path) -> list[Dispatched]:
    """`path` is the module's file."""
    reflection = module._function.reflection
    if module_format.LEDGER_KEY not in reflection:
        raise ModelError.about(module._file, f"this module does not record its nodes; {RECOMPILE}")
    ledger, batches = (json.loads(reflection[key]) for key in (module_format.LEDGER_KEY, module_format.BATCHES_KEY))
    times: dict[tuple[int, ...], dict[tuple[int, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    # What IREE fuses may be traced to a kernel too, from which it only takes a size.
    kernels = {number for batch in batches for symbol, nodes in batch if "_dispatch_" not in symbol for number in nodes}
    for place, event in _places(_recorded(module, path, feeds, calls, folder), batches):
        listed = batches[place[0]][place[1]][1]
        times[tuple([x for x in listed if x not in kernels] or listed)][place].append(
            event["tile_duration_sum_ns"] / 1e9
        )
    sizes, found = _Formulas(ledger["factors"], feeds), []
    for numbers, places in sorted(times.items()):
        nodes = [ledger["nodes"][number] for number in numbers]
        turns = max(map(len, places.values())) / calls  # of a loop
        moved = max((sizes(node["read"]) for node in nodes), default=0) + sum(sizes(x["written"]) for x in nodes[-1:])
        seconds = sum(median(each) * len(each) for each in places.values()) / calls
        names, operators = ([node[key] for node in nodes] for key in ("name", "operator"))
        if turns >= 1:  # the rest ran once, on loading
            found.append(
                Dispatched(names, operators, seconds, turns * sum(sizes(x["work"]) for x in nodes), turns * moved)
            )
    return found


def _recorded(
    module: Compiled, path: Path, feeds: Mapping[str, Array], calls: int, folder: Path
) -> list[list[dict[str, Any]]]:
    """The dispatches of each command buffer that ran, in order."""
    flags = [f"--module={path}", f"--function={module_format.ENTRY_FUNCTION}", thread_flag(module._threads)]
    flags += ["--device=local-task", "--device_allocator=caching", f"--benchmark_min_time={calls}x"]
    flags += ["--device_profiling_mode=host-execution", f"--device_profiling_output={folder / 'events'}"]
    if module._module.archive is not None:
        flags.append(f"--parameters={module_format.PARAMETER_SCOPE}={archive_of(path)}")
    for index, array in enumerate(module._checked(feeds)):
        array.tofile(file := folder / f"{index}.bin")
        spelling = "x".join([*map(str, array.shape), Element.of(array.dtype).spelling])
        flags.append(f"--input={spelling}=@{file}" if array.size else f"--input={spelling}")
    _run(module, "iree-benchmark-module", *flags)
    text = _run(module, "iree-profile", "export", "--format=ireeperf-jsonl", "--output=-", str(folder / "events"))
    submissions = defaultdict(list)
    for record in map(json.loads, text.splitlines()):
        if record["record_type"] == "host_execution_event" and record["op"] == "dispatch":
            submissions[record["submission_id"]].append(record)
    return [sorted(events, key=lambda event: event["command_index"]) for _, events in sorted(submissions.items())]


def _run(module: Compiled, tool: str, *arguments: str) -> str:
    program = Path(_runtime_libs.library_path, tool + ".exe" * (sys.platform == "win32"))
    finished = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace", check=False)
    if finished.returncode:
        raise ModelError.about(module._file, f"{tool} failed, which is a bug to report: {first_line(finished.stderr)}")
    return finished.stdout


def _places(submissions: Sequence[Sequence[Any]], batches: Sequence[Any]) -> Iterator[tuple[tuple[int, int], Any]]:
    """Each submission is the next batch in the code that has its kernels. Those without work leave no event."""
    number = -1
    for events in submissions:
        for number in [*range(number + 1, len(batches)), *range(number + 1)]:  # noqa: B020
            remaining = iter(enumerate(batches[number]))
            indices = [next((n for n, (symbol, _) in remaining if symbol == event["key"]), -1) for event in events]
            if -1 not in indices:
                yield from (((number, index), event) for index, event in zip(indices, events, strict=True))
                break


class _Formulas:
    """Evaluates those of a ledger."""

    def __init__(self, factors: Sequence[Any], feeds: Mapping[str, Array]) -> None:
        self._values: list[float] = []
        for name, *arguments in factors:
            if name == "size":
                self._values.append(feeds[arguments[0]].shape[arguments[1]])
            elif (numbers := list(map(self, arguments))) and not any(map(math.isnan, numbers)):
                self._values.append((_FUNCTIONS.get(name) or getattr(dims, name))(*numbers))
            else:
                self._values.append(math.nan)

    def __call__(self, formula: Any) -> float:
        if isinstance(formula, int):
            return formula
        return sum(math.prod((self._values[each] for each in factors), start=number) for number, *factors in formula)
