"""onnxruntime's time for each of our kernels. It fuses otherwise, so its nodes count for the nearest of ours."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from onnx import GraphProto, NodeProto

from onnx_prism.io.model import Model
from onnx_prism.onnxruntime_sessions import onnxruntime_session
from prism_passes.dialect.types import Array
from prism_passes.errors import Error, ModelError, first_line

_EVENT_SUFFIX = "_kernel_time"


def session_for(model: Model, feeds: Mapping[str, Array], threads: int, record: Path | None = None) -> Any:
    try:
        settings = {"session.force_spinning_stop": "1"}
        session = onnxruntime_session(model, optimized=True, threads=threads, settings=settings, profile=record)
        session.run(None, feeds)
    except Error:
        raise
    except Exception as error:  # its errors have no common base
        raise ModelError.about(model.file, f"onnxruntime fails ({first_line(error)}); omit --against") from None
    return session


def seconds_by_name(
    model: Model, feeds: Mapping[str, Array], threads: int, calls: int, folder: Path
) -> dict[str, float]:
    """Of the nodes that are left after its optimisations."""
    session, times = session_for(model, feeds, threads, folder / "peer"), defaultdict(list)
    for _ in range(calls - 1):
        session.run(None, feeds)
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if event["name"].endswith(_EVENT_SUFFIX):
            times[event["name"].removesuffix(_EVENT_SUFFIX)].append(event["dur"] / 1e6)
    return {name: median(each) * len(each) / calls for name, each in times.items()}


def shared_out(seconds: Mapping[str, float], kernels: Sequence[Sequence[str]], graph: GraphProto) -> list[float]:
    """For each kernel, given by its nodes' names. A node with a new name counts with the one that ran before it."""
    nodes, shares = list(graph.node), [0.0] * len(kernels)
    places = {name: place for place, node in enumerate(nodes) for name in (node.name, *node.output) if name}
    # Our rules add to a name after a slash, and our fusions take that of the module that was exported.
    owners = {name.rpartition("/")[0]: index for index, names in enumerate(kernels) for name in names}
    owners |= {name: index for index, names in enumerate(kernels) for name in names}
    named = {place: _by_prefix(owners, node.name, "/") for place, node in enumerate(nodes)}
    nearest, index = _spread({place: index for place, index in named.items() if index is not None}, nodes), 0
    for name, each in seconds.items() if kernels else ():
        shares[index := nearest.get(_by_prefix(places, name), index)] += each  # type: ignore[arg-type]
    return shares


def _by_prefix(numbers: Mapping[str, int], name: str, separator: str = "") -> int | None:
    """That of the longest start of the name."""
    ends = (end for end in range(len(name), 0, -1) if (name + separator).startswith(separator, end))
    return next((numbers[name[:end]] for end in ends if name[:end] in numbers), None)


def _spread(known: dict[int, int], nodes: Sequence[NodeProto]) -> dict[int, int]:
    """From node to neighbouring node."""
    touching, queue = defaultdict(list), deque(known)
    for place, node in enumerate(nodes):
        for name in (*node.input, *node.output):
            touching[name].append(place)
    while queue:
        node = nodes[place := queue.popleft()]
        for other in (other for name in (*node.output, *node.input) if name for other in touching.pop(name, ())):
            if other not in known:
                known[other] = known[place]
                queue.append(other)
    return known
