"""Hold the targets of the vendors' toolchains to the toolchains themselves, or write them anew.

Each toolchain is installed into an environment of its own under the folder.
"""

import argparse
import difflib
import re
import shlex
import subprocess
import sys
import venv
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import onnx_prism
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.toolchains import runner
from onnx_prism.toolchains.judging import Judge, Verdict
from onnx_prism.toolchains.probing import Journal, Prober
from onnx_prism.toolchains.verifying import Bench
from onnx_prism.verification.comparison import Tolerance
from prism_passes.transforms.ports import Specialize

ROOT = Path(__file__).resolve().parents[1]
PROBED = ROOT / "passes" / "prism_passes" / "targets" / "shipped" / "probed"
PAGE = ROOT / "docs" / "toolchains.md"
LEAST_SHARES = {"qnn": 0.95, "rknn": 0.85, "opencv": 0.95, "mnn": 0.95, "tract": 0.95, "tvm": 0.95}
STEPS = "probe", "routes", "models"
RIGHT, NO_ROUTE = "ok", "no route"


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    feeds: dict[str, np.ndarray]
    outputs: list[str] | None = None
    without_loss: str | None = None
    """The name of the same model without it."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds.items()}


def subjects() -> Iterator[Subject]:
    for path in sorted((ROOT / "test" / "models").rglob("*.onnx")):
        graph, arrays = onnx.load(path).graph, np.load(path.with_suffix(".npz"))
        feeds = {info.name: arrays[info.name] for info in graph.input}
        losses = [node for node in graph.node if node.op_type == "SoftmaxCrossEntropyLoss"]
        if losses and "training" not in path.stem:
            yield Subject(path.stem, path, feeds, [losses[0].input[0]])
            yield Subject(f"{path.stem} + loss", path, feeds, without_loss=path.stem)
        else:
            yield Subject(path.stem, path, feeds)
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 20000, (1, 16))
    feeds = {"input_ids": ids, "attention_mask": np.tri(1, 16, 11, dtype="i8"), "token_type_ids": np.zeros_like(ids)}
    yield Subject("all-MiniLM-L6-v2", Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feeds)


def environment(name: str, folder: Path) -> Path:
    if not (stamp := folder / name / "installed").exists():
        venv.create(folder / name, with_pip=True)
        for arguments in runner.SHIPPED[name]:
            subprocess.run([folder / name / "bin" / "pip", "install", "--quiet", *shlex.split(arguments)], check=True)
        stamp.touch()
    return folder / name


def probe(prober: Prober, name: str, *, writes: bool) -> bool:
    path, text = PROBED / f"{name}.toml", prober.target(None, quotes=False)
    if writes:
        path.write_text(text)
    print(*difflib.unified_diff(path.read_text().splitlines(), text.splitlines(), lineterm=""), sep="\n", end="")
    return path.read_text() == text


def routes(prober: Prober, judge: Judge, name: str) -> bool:
    """The route of each call of floats that failed must not be wrong there."""
    verdicts = []
    for case, (verdict, _) in prober.outcomes.items():
        if verdict == Verdict.RIGHT or case.change:
            continue
        try:
            model = onnx_prism.decompose(case.proto, target=name)
        except onnx_prism.Error:
            verdicts.append(NO_ROUTE)
            continue
        judgement = judge(Model(model, case.kind), case.feeds, case.expected, Model(case.proto, case.kind))
        verdicts.append(judgement.verdict.name.lower())
        if not judgement.is_usable:
            node = onnx.printer.to_text(case.proto.graph.node[-1]).strip()
            print(f"{name}: {node} {judgement.verdict.phrase}: {judgement.evidence}")
    print(
        f"{name}: routes:", ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts)), flush=True
    )
    return "wrong" not in verdicts


def before_and_after(subject: Subject, toolchain: runner.Runner, folder: Path) -> tuple[str, str]:
    original = Source.open(subject.path).specialized(Specialize(subject.shapes, outputs=subject.outputs))
    # No runtime here has the training operators. Other tests hold their rules to PyTorch.
    is_training = "training" in subject.name
    reference = Source.open(onnx_prism.decompose(original.model().proto)) if is_training else original
    bench = Bench(reference, subject.feeds, toolchain, Tolerance())

    def cell(model: onnx.ModelProto) -> str:
        judgement = bench.trial(Model(model, subject.name)).judgement
        if judgement.verdict == Verdict.FALLBACK:
            return f"CPU {judgement.message.count(',') + 1}" if toolchain.name == "rknn" else "CPU"
        return {Verdict.RIGHT: RIGHT, Verdict.WRONG: "wrong"}.get(judgement.verdict, "refused")

    before = cell(original.model().proto)
    try:
        options = {"input_shapes": subject.shapes, "outputs": subject.outputs}
        result = onnx_prism.decompose(subject.path, target=toolchain.name, **options)
    except onnx_prism.Error as error:
        print(error)
        return before, NO_ROUTE
    onnx.save(result, folder / f"{subject.name}.onnx")
    return before, cell(result)


def is_right(name: str, subject: Subject, cells: dict[str, tuple[str, str]]) -> bool:
    """RKNN leaves some layers to the CPU in most models. There must be no more of them, but for those of a loss."""

    def on_cpu(cell: str) -> int:
        return int(cell.split()[1]) if cell.startswith("CPU") else 0 if cell == RIGHT else sys.maxsize

    before, after = cells[subject.without_loss or subject.name]
    if name != "rknn" or not cells[subject.name][1].startswith("CPU"):
        return cells[subject.name][1] == RIGHT
    return on_cpu(after) <= on_cpu(before)


def models(toolchain: runner.Runner, folder: Path, pattern: str, *, writes: bool) -> bool:
    name, listed, cells = toolchain.name, [each for each in subjects() if re.search(pattern, each.name)], {}
    for subject in listed:
        cells[subject.name] = before_and_after(subject, toolchain, folder)
        print(f"{name}: {subject.name}: {' → '.join(cells[subject.name])}", flush=True)
    right = [is_right(name, subject, cells) for subject in listed]
    worked = [before == RIGHT or (name == "rknn" and before.startswith("CPU")) for before, _ in cells.values()]
    print(f"{name}: {sum(worked)} → {sum(right)} of {len(listed)}", flush=True)
    if writes:
        column = {key: before if before == after else f"{before} → {after}" for key, (before, after) in cells.items()}
        update_page(name, column | {"**Right**": f"**{sum(worked)} → {sum(right)}**"} if not pattern else column)
    is_broken = any(
        after == "wrong" or (did and after in ("refused", NO_ROUTE))
        for did, (_, after) in zip(worked, cells.values(), strict=True)
    )
    return sum(right) >= LEAST_SHARES[name] * len(listed) and not is_broken


def update_page(name: str, column: dict[str, str]) -> None:
    lines = PAGE.read_text().splitlines()
    for index, line in enumerate(lines):
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if cells[0] in column and len(cells) == 1 + len(LEAST_SHARES):
            cells[1 + list(LEAST_SHARES).index(name)] = column[cells[0]]
            lines[index] = f"| {' | '.join(cells)} |"
    PAGE.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", nargs="+", choices=LEAST_SHARES, default=list(LEAST_SHARES))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--models", default="", help="a regular expression for their names")
    parser.add_argument("--write", action="store_true", help="write the probed files and the manual's table")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build" / "toolchains", help="it also keeps each probe's runs"
    )
    options, passed = parser.parse_args(), []
    warnings.simplefilter("ignore", UserWarning)
    for name in options.on:
        with runner.opened(name, folder := environment(name, options.folder), None) as toolchain:
            prober = Prober(judge := Judge(toolchain), Journal(folder / "journal"), sys.maxsize)
            if {"probe", "routes"} & set(options.steps):
                passed.append(probe(prober, name, writes=options.write))
            if "routes" in options.steps:
                passed.append(routes(prober, judge, name))
            if "models" in options.steps:
                passed.append(models(toolchain, folder, options.models, writes=options.write))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
