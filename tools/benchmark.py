"""Time onnx-prism beside its peers, and write the tables and the chart of docs/performance.md.

Needs the `benchmark` extra, a C++ compiler for torch.compile, and 10 GB of memory. It downloads the models.
"""

import argparse
import gc
import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import matplotlib
import torch
from benchmarks import kernels, language_model, lora, memory, rewriting, whole_models
from benchmarks.timing import CORES, Comparison
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


PARTS: dict[str, Callable[[int], Iterator[Comparison]]] = {
    part.__name__: part
    for part in (
        whole_models.models,
        whole_models.compiling,
        kernels.losses,
        kernels.gradient,
        kernels.softmaxes,
        language_model.distilgpt2,
        lora.steps,
        rewriting.decompose,
        memory.logits,
    )
}


def row(each: Comparison) -> str:
    ours, theirs = (f"{x:.{2 if x < 3 else 1 if x < 100 else 0}f} {each.unit}" for x in (each.ours, each.theirs))
    ours, theirs = (ours, theirs) if each.peer else ("", "")
    return f"| {each.work} | {ours} | {each.peer} | {theirs} | **{each.ratio:.2f}** |"


def table(comparisons: Sequence[Comparison]) -> str:
    return "\n".join(["| Work | Ours | Against | Theirs | Ratio |", "|---|---:|---|---:|---:|", *map(row, comparisons)])


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "onnxruntime", "openvino", "onnxscript")
    ]
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        f"Measured on {CORES} cores of an {(names or [platform.machine()])[0]} ({vectors}), with {', '.join(versions)}."
    )


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    figure = Figure(figsize=(9, 0.3 * len(comparisons) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([each.work.replace("`", "") for each in comparisons], [each.ratio for each in comparisons])
    axes.bar_label(bars, [f"{each.ratio:.2f} of {each.peer}" for each in comparisons], padding=3, fontsize=9)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(xlabel="our time over the peer's (shorter is faster)", xlim=(0, 1.6))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def write_page(comparisons: Sequence[Comparison]) -> None:
    def contents(match: re.Match[str]) -> str:
        name = match[1]
        text = machine() if name == "machine" else table([each for each in comparisons if each.table == name])
        return f"<!-- {name} -->\n{text}\n<!-- end -->"

    page = DOCS / "performance.md"
    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", contents, page.read_text(), flags=re.DOTALL))
    draw([each for each in comparisons if each.table in ("models", "peers") and each.peer], DOCS / "performance.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", help="print these parts, and write nothing")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(CORES)
    comparisons = []
    for name in options.only or PARTS:
        for comparison in PARTS[name](options.rounds):
            print(row(comparison), flush=True)
            comparisons.append(comparison)
            gc.collect()
    if not options.only:
        write_page(comparisons)


if __name__ == "__main__":
    main()
