"""Build the package, check what it holds, and use it from a clean environment outside the checkout."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from dev import TORCH

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = (ROOT / "passes" / "prism_passes", ROOT / "python" / "onnx_prism")
IN_THE_SDIST = {
    *("docs", "examples", "passes", "python"),
    *(".gitignore", "CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"),
}
SOURCES = ("wheel", "sdist", "git")
USES = (
    "decompose classifier.onnxtext -o plain.onnx --target tensorrt --verify",
    "compile plain.onnx -o model.vmfb --verify",
)
WITH_AN_EXTRA = {
    "onnxruntime": """
trainer = onnx_prism.Trainer("classifier.onnxtext", onnx_prism.grad("classifier.onnxtext", optimizer="sgd"))
trainer.step({"features": numpy.eye(2, dtype="f4"), "labels": numpy.arange(2)})
assert onnx_prism.verify("classifier.onnxtext", "plain.onnx", on="onnxruntime")""",
    "torch": """
import torch
assert onnx_prism.grad(onnx_prism.torch.export(torch.nn.Linear(2, 3), (torch.ones(1, 2),))).graph.output[2]""",
}


def run(*command: str | Path, folder: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.call(command, cwd=folder, env=environment):
        sys.exit(f"failed: {' '.join(map(str, command))}")


def expect(archive: Path, found: set[str], wanted: set[str]) -> None:
    if found != wanted:
        sys.exit(f"{archive.name} lacks {sorted(wanted - found)}, and should not hold {sorted(found - wanted)}")


def check_contents(wheel: Path, sdist: Path) -> None:
    """The wheel is built from the sdist, so that lacks nothing if the wheel does not."""
    wanted = {f"{package.name}/py.typed" for package in PACKAGES}
    for package in PACKAGES:
        files = [file for file in package.rglob("*.*") if "__pycache__" not in file.parts]
        wanted |= {file.relative_to(package.parent).as_posix() for file in files}
    with zipfile.ZipFile(wheel) as archive:
        expect(wheel, {name for name in archive.namelist() if ".dist-info/" not in name}, wanted)
    with tarfile.open(sdist) as archive:
        expect(sdist, {name.split("/")[1] for name in archive.getnames()}, IN_THE_SDIST)


def install_and_use(url: str, extras: list[str], python: str, folder: Path) -> None:
    folder.mkdir()
    scripts = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run(python, "-m", "venv", "--without-pip", "venv", folder=folder)
    wanted = [f"onnx-prism[{','.join(extras)}] @ {url}", *([TORCH] if "torch" in extras else [])]
    run(sys.executable, "-m", "pip", "--python", "venv", "install", "-q", "--no-compile", *wanted, folder=folder)
    if "onnxruntime" not in extras and any(folder.glob("venv/**/site-packages/onnxruntime")):
        sys.exit("the choice of onnxruntime's build must be left to the user")
    shutil.copy(ROOT / "examples" / "classifier.onnxtext", folder)
    for arguments in USES:
        run(scripts / "onnx-prism", *arguments.split(), folder=folder)
    run(scripts / "onnx-prism-opt", "--canonicalize", "plain.onnx", "-o", "plain.mlir", folder=folder)
    for extra in extras:
        run(scripts / "python", "-c", f"import numpy, onnx_prism{WITH_AN_EXTRA[extra]}", folder=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from", dest="sources", nargs="+", choices=SOURCES, default=SOURCES[:1], help="git is HEAD")
    parser.add_argument("--extras", nargs="+", choices=WITH_AN_EXTRA, default=[])
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--quiet", "--no-isolation", "--outdir", folder, ROOT, folder=folder)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        check_contents(wheel, sdist)
        clone = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older versions of pip need a host
        urls = {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": clone}
        for source in options.sources:
            install_and_use(urls[source], options.extras, options.python, folder / source)
            print(f"onnx-prism works when installed from {source}", flush=True)


if __name__ == "__main__":
    main()
