"""A profile as a table."""

from collections import defaultdict
from collections.abc import Sequence

from onnx_prism.api.profiling import KernelTime, Profile
from prism_passes.errors import counted, printable

_WIDEST_KERNEL = 40


def as_table(profile: Profile) -> str:
    kinds = defaultdict(list)
    for kernel in profile.kernels:
        kinds["+".join(kernel.operators)].append(kernel)
    by_node = [_row([x], "+".join(x.operators), next(filter(None, x.nodes[::-1]), "")) for x in profile.kernels]
    by_kind = sorted(kinds.items(), key=lambda kind: -sum(x.ms for x in kind[1]))
    heads = ["ms", "Limit", "Bound by", *filter(None, [profile.against]), "Kernel"]
    rows = [[*heads, "Node"], *by_node, [""] * (len(heads) + 1), [*heads, "Nodes"]]
    rows += [_row(kernels, kind, str(len(kernels))) for kind, kernels in by_kind]
    *numbers, kernel_width, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([*map(str.rjust, row, numbers), row[-2].ljust(kernel_width), row[-1]]).rstrip() for row in rows]
    inside, threads = sum(x.ms for x in profile.kernels), counted(profile.threads, "thread")
    peer = f"; {profile.against} takes {profile.against_ms:.3f} ms" if profile.against else ""
    total = f"a call takes {profile.ms:.3f} ms on {threads}, and its kernels {inside:.3f} ms{peer}"
    rates = f"{profile.multiply_adds_per_second / 1e9:.0f} G multiply-adds and {profile.bytes_per_second / 1e9:.0f} GB"
    return "\n".join([*lines, "", total, f"the limits are for {rates} in a second"])


def _row(kernels: Sequence[KernelTime], kind: str, node: str) -> list[str]:
    limits, bounds = [x.limit_ms for x in kernels], {x.bound_by or "-" for x in kernels}
    limit = "-" if None in limits else f"{sum(filter(None, limits)):.3f}"
    against = [] if kernels[0].against_ms is None else [f"{sum(x.against_ms or 0 for x in kernels):.3f}"]
    bound = bounds.pop() if len(bounds) == 1 else "both"
    short = kind if len(kind) <= _WIDEST_KERNEL else kind[: _WIDEST_KERNEL - 3] + "..."
    return [f"{sum(x.ms for x in kernels):.3f}", limit, bound, *against, printable(short), printable(node)]
