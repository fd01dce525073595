"""The command line of `onnx-prism`. It imports nothing heavy, so that `--help` is instant."""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnx_prism import __version__
from onnx_prism.cli.console import Console
from onnx_prism.cli.parsing import Parser
from onnx_prism.cli.status import COMMAND_LINE_AT_FAULT, DONE, exit_status

_MODEL = "an .onnx, .onnxtext, .json or .mlir file"
# The first of each also stands in the program's own help.
_EXAMPLES = {
    "check": ["model.onnx --target tensorrt", "model.onnx --opset 13 --json"],
    "decompose": [
        "model.onnx -o plain.onnx --target tensorrt --verify",
        "model.onnx -o plain.onnx --ops Gelu,LayerNormalization",
        "model.onnx -o plain.onnx --target qnn --input-shape x=1x3x224x224",
    ],
    "verify": ["model.onnx plain.onnx", "model.onnx model.vmfb --inputs batch.npz --rtol 1e-3"],
    "grad": ["model.onnx -o step.onnx --loss cross-entropy --optimizer adamw", "loss.onnx -o step.onnx --wrt 'head.*'"],
    "compile": ["model.onnx -o model.vmfb --verify", "model.onnx -o model.vmfb --device cuda --arch sm_80"],
    "run": ["model.vmfb --inputs batch.npz -o results.npz", "model.onnx --inputs batch.npz --json"],
    "targets": ["--json"],
    "completion": [
        "bash > ~/.local/share/bash-completion/completions/onnx-prism",
        'zsh > "${fpath[1]}/_onnx-prism"',
        "fish > ~/.config/fish/completions/onnx-prism.fish",
    ],
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    console = Console(as_json="--json" in words)  # known before parsing, so that a wrong command line gets JSON too

    def run() -> int:
        parser = _parser()
        if not words:
            parser.print_help(sys.stderr)
            return COMMAND_LINE_AT_FAULT
        options = parser.parse_args(words)
        if options.command == "completion":
            from onnx_prism.cli.completion import script

            console.show(script(parser, options.shell))
            return DONE
        from onnx_prism.cli import commands

        status: int = getattr(commands, options.command)(options, console)
        return status

    return exit_status("onnx-prism", run, console)


class _PrintCMakeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(Path(__file__).parents[1].joinpath("cmake").as_posix())
        parser.exit()


def _parser() -> Parser:
    tour = "".join(f"  onnx-prism {name} {_EXAMPLES[name][0]}\n" for name in ("check", "decompose", "compile", "run"))
    parser = Parser(
        prog="onnx-prism",
        description="Decompose ONNX operators, check that the numbers are the same,\nand compile ahead of time.",
        epilog=f"examples:\n{tour}\nexit status: 0 done, 1 the model is at fault, 2 the command line is",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--cmake-dir", action=_PrintCMakeDir, nargs=0, help="show where OnnxPrism.cmake is, and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "\n".join(["examples:", *(f"  onnx-prism {name} {example}" for example in _EXAMPLES[name])])
        return subparsers.add_parser(name, help=summary, description=summary, epilog=epilog)

    decompose = command("decompose", "rewrite operators in those that a target takes")
    decompose.add_argument("model", metavar="MODEL", help=_MODEL)
    decompose.add_argument("-o", "--output", metavar="OUT", required=True, help="its extension picks the format")
    blocks = "compute the last product, the loss and their gradients in a Loop, this many rows at a time"
    decompose.add_argument("--block-logits", metavar="ROWS", type=int, help=blocks)

    check = command("check", "list what a target does not take, and the routes around it")
    check.add_argument("model", metavar="MODEL", help=_MODEL)

    for planner in decompose, check:
        planner.add_argument("--target", metavar="NAME|FILE", help="one of `onnx-prism targets`, or a .toml file")
        planner.add_argument("--ops", metavar="A,B", help="operators to remove (default: the losses, and private ones)")
        planner.add_argument("--opset", metavar="N", type=int, help="the opset of the result, from 10 up")
        planner.add_argument(
            "--loss-form", choices=["onehot", "gather"], help="default: onehot, or a target's cheapest"
        )
        planner.add_argument("--approximate", action="store_true", help="allow approximations where nothing else works")

    verify = command("verify", "run two models and compare their outputs")
    verify.add_argument("before", metavar="BEFORE", help=f"the original, {_MODEL}")
    verify.add_argument("after", metavar="AFTER", help="the rewritten model, or a compiled .vmfb")

    for shaper in decompose, check, verify:
        fixes = "fix the sizes of an input, as in x=1x3x224x224; repeat it for others"
        shaper.add_argument(
            "--input-shape", metavar="NAME=AxB", type=parse_shapes, action="extend", default=[], help=fixes
        )

    grad = command("grad", "add gradients to a model")
    _add_grad_options(grad)

    compile_ = command("compile", "compile a model ahead of time")
    compile_.add_argument("model", metavar="MODEL", help=_MODEL)
    compile_.add_argument("-o", "--output", metavar="OUT.vmfb", help="needed for a module; the IR goes to stdout")
    compile_.add_argument("--emit", choices=["module", "linalg"], default="module", help="linalg is the lowered IR")
    whole = "keep a language model's logits whole, which takes more memory"
    compile_.add_argument("--no-block-logits", dest="block_logits", action="store_false", help=whole)

    for writer in decompose, compile_:
        writer.add_argument("--verify", action="store_true", help="write OUT only if it computes what MODEL does")
    for checker in decompose, verify, compile_:
        checker.add_argument("--inputs", metavar="FILE.npz", help="verify on these arrays (default: make valid ones)")
        checker.add_argument("--rtol", metavar="R", type=_tolerance, help="relative tolerance (default: by type)")
        checker.add_argument("--atol", metavar="A", type=_tolerance, help="absolute tolerance (default: by type)")

    run = command("run", "run a compiled module")
    run.add_argument("file", metavar="FILE", help="a .vmfb, or a model to compile first")
    run.add_argument("--inputs", metavar="FILE.npz", help="arrays named after the model's inputs")
    run.add_argument("-o", "--output", metavar="FILE.npz", help="store the outputs by name (default: print them)")

    for compiler, default in (compile_, "cpu"), (run, None):
        devices = ["cpu", "cuda", "rocm", "vulkan", "metal"]
        compiler.add_argument("--device", choices=devices, default=default, help="what to compile for (default: cpu)")
        examples = "such as x86-64-v3, aarch64, sm_80 or gfx1100 (default: this processor, or the device's usual one)"
        compiler.add_argument("--arch", metavar="NAME", help=examples)

    targets = command("targets", "list the targets that --target knows by name")
    for reporter in decompose, check, verify, grad, compile_, run, targets:
        reporter.add_argument("--json", action="store_true", help="print the result as one JSON object")

    completion = command("completion", "print a script that completes these commands in a shell")
    completion.add_argument("shell", choices=["bash", "zsh", "fish"])
    return parser


def _add_grad_options(grad: argparse.ArgumentParser) -> None:
    def repeated(flag: str, metavar: str, parse: Callable[[str], Any], summary: str) -> None:
        grad.add_argument(flag, metavar=metavar, type=parse, action="extend", help=summary)

    grad.add_argument("model", metavar="MODEL", help=_MODEL)
    grad.add_argument("-o", "--output", metavar="OUT", required=True, help="its extension picks the format")
    grad.add_argument("--of", metavar="NAME", help="the value to differentiate (default: the first output)")
    repeated("--wrt", "GLOB,...", _names, "inputs or initializers to differentiate by (default: the weights)")
    repeated("--frozen", "GLOB,...", _names, "those to leave out")
    losses = "first attach a loss: cross-entropy, nll, soft-cross-entropy, mse, l1 or bce-with-logits"
    grad.add_argument("--loss", metavar="KIND", help=losses)
    repeated("--loss-option", "NAME=VALUE", _option, "such as ignore_index=0, weight=[1,3,1] or label_smoothing=0.1")
    grad.add_argument("--optimizer", metavar="KIND", help="also update the weights: sgd or adamw")
    repeated("--optimizer-option", "NAME=VALUE", _option, "such as momentum=0.9 or weight_decay=0.1")
    repeated("--padding-idx", "TABLE=I", _rows, "row I of an embedding table gets no gradient")
    repeated("--mask-padding", "TABLE", _names, "also look the padding row up as zeros")
    repeated("--scale-grad-by-freq", "TABLE", _names, "divide a row's gradient by how often it is looked up")


def _names(text: str) -> list[str]:
    return text.split(",")


def _rows(text: str) -> list[tuple[str, int]]:
    parts = [part.rpartition("=") for part in re.split(r"(?<=\d),(?=[^,]*=)", text)]
    if not all(table and re.fullmatch(r"-?[0-9]{1,18}", row) for table, _, row in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like embedding.weight=0")
    return [(table, int(row)) for table, _, row in parts]


def _option(text: str) -> list[tuple[str, Any]]:
    """The value is JSON, or else a word."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like NAME=VALUE")
    try:
        return [
            (name.replace("-", "_"), json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value)))
        ]
    except ValueError:
        return [(name.replace("-", "_"), value)]


def parse_shapes(text: str) -> list[tuple[str, list[int]]]:
    """Commas may separate several, and a name may hold any character."""
    shapes = []
    for part in re.split(r"(?<=\d),(?=[^,]*=)", text):
        name, equals, sizes = part.rpartition("=")
        if not equals or not re.fullmatch(r"([0-9]{1,18}([xX,][0-9]{1,18})*)?", sizes):
            raise argparse.ArgumentTypeError(f"{part!r} is not like x=1x3x224x224")
        shapes.append((name, [int(size) for size in re.findall(r"\d+", sizes)]))
    return shapes


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0 up")
