"""How much of onnx-mlir's own tests `onnx-prism-opt` reads, and whether onnx-mlir-opt reads what it prints."""

import argparse
import contextlib
import io
import re
import shutil
import subprocess
from pathlib import Path

from onnx_prism.cli import opt

FAMILIES = ("decompose", "recompose", "canonicalization", "shape_inference")
PASSES = ("", "--shape-inference", "--canonicalize", "--decompose-onnx", "--recompose-onnx", "--constprop-onnx")


def function_count(text: str) -> int:
    return len(re.findall(r"^\s*func\.func ", text, re.MULTILINE))


def printed(path: Path, flags: str, verbose: bool) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        opt.main(["--split-input-file", *flags.split(), str(path)])
    if verbose:
        print(re.sub(r"(?m)^(?=.)", f"{flags} ", errors.getvalue().replace(f"{path.parent}/", "")), end="")
    return output.getvalue()


def read_back(text: str, verbose: bool) -> int:
    """How many of the text's functions onnx-mlir-opt reads."""
    done = subprocess.run(["onnx-mlir-opt", "--split-input-file"], input=text, capture_output=True, text=True)
    if verbose:
        print("".join(re.findall(r".*error:.*\n", done.stderr)), end="")
    return function_count(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of onnx/onnx-mlir")
    parser.add_argument("--verbose", action="store_true", help="show each diagnostic")
    options = parser.parse_args()
    folder = options.checkout / "test" / "mlir" / "onnx"
    # The files of errors hold functions that must not be read.
    paths = sorted(path for name in FAMILIES for path in folder.glob(f"onnx_{name}*.mlir") if "error" not in path.stem)
    if not paths:
        parser.error(f"{folder} holds none of onnx-mlir's tests")
    total = sum(function_count(path.read_text()) for path in paths)
    rows = [f"| Pass | Printed, of {total} functions | Of those, read by onnx-mlir-opt |", "|---|---|---|"]
    for flags in PASSES:
        text = "\n// -----\n".join(printed(path, flags, options.verbose) for path in paths)
        count = function_count(text)
        again = read_back(text, options.verbose) if shutil.which("onnx-mlir-opt") else "not on PATH"
        rows.append(f"| {f'`{flags}`' if flags else 'none'} | {count} ({count / total:.1%}) | {again} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
