"""The program `onnx-prism`. It imports what a command needs only once its line is read, so `--help` is instant."""

import argparse
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnx_prism import __version__
from onnx_prism.cli import parsing
from onnx_prism.cli.console import COMMAND_LINE_AT_FAULT, DONE, Console, exit_status
from onnx_prism.cli.parsing import Parser

_MODEL = "an .onnx, .onnxtext, .json or .mlir file"
# The first of each also stands in the program's own help.
_EXAMPLES = {
    "check": ["model.onnx --target tensorrt", "model.onnx --opset 13 --json"],
    "decompose": [
        "model.onnx -o plain.onnx --target tensorrt --verify",
        "model.onnx -o fitted.onnx --on 'python my_chip.py' --save-target my_chip.toml",
        "model.onnx -o plain.onnx --ops Gelu,LayerNormalization",
        "model.onnx -o plain.onnx --target qnn --input-shape x=1x3x224x224",
    ],
    "verify": [
        "model.onnx plain.onnx",
        "model.onnx model.vmfb --inputs batch.npz --rtol 1e-3",
        "model.onnx model.onnx --on opencv --reproducer bug.onnx",
    ],
    "probe": [
        "--on 'python my_chip.py' -o my_chip.toml",
        "--on tvm --python tvm-env/bin/python -o tvm.toml --ops Pad,Resize",
    ],
    "grad": ["model.onnx -o step.onnx --loss cross-entropy --optimizer adamw", "loss.onnx -o step.onnx --wrt 'head.*'"],
    "compile": ["model.onnx -o model.vmfb --verify", "model.onnx -o model.vmfb --device cuda --arch sm_80"],
    "run": ["model.vmfb --inputs batch.npz -o results.npz", "model.onnx --inputs batch.npz --json"],
    "profile": ["model.onnx --inputs batch.npz --against onnxruntime", "model.vmfb --threads 1 --json"],
    "targets": ["--json"],
    "completion": [
        "bash > ~/.local/share/bash-completion/completions/onnx-prism",
        'zsh > "${fpath[1]}/_onnx-prism"',
        "fish > ~/.config/fish/completions/onnx-prism.fish",
    ],
}


def make_parser() -> Parser:
    tour = "".join(f"  onnx-prism {name} {_EXAMPLES[name][0]}\n" for name in ("check", "decompose", "compile", "run"))
    parser = Parser(
        prog="onnx-prism",
        description="Decompose ONNX operators, check that the numbers are the same,\nand compile ahead of time.",
        epilog=f"examples:\n{tour}\nexit status: 0 done, 1 the model is at fault, 2 the command line is",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--cmake-dir", action=_PrintCMakeDir, nargs=0, help="show where OnnxPrism.cmake is, and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *option_groups: Callable[[ArgumentParser], None]) -> None:
        epilog = "\n".join(["examples:", *(f"  onnx-prism {name} {example}" for example in _EXAMPLES[name])])
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        for add_options in option_groups:
            add_options(added)

    rewrite = _model, _model_output, _planning, _part, _partial, _block_logits, _verify_first, _repairing, _json
    command("decompose", "rewrite operators in those that a target takes", *rewrite)
    survey = _model, _planning, _part, _json
    command("check", "list what a target does not take, and the routes around it", *survey)
    command("verify", "run two models and compare their outputs", _two_models, _part, _comparing, _reproducing, _json)
    command("probe", "learn what a toolchain takes, and write it as a target", _probing, _json)
    command("grad", "add gradients to a model", _model, _model_output, _gradients, _input_shapes, _json)
    compiling = _model, _module_output, _device, _threads, _part, _verify_first, _json
    command("compile", "compile a model ahead of time", *compiling)
    command("run", "run a compiled module", _running, _results, _threads, _device, _json)
    command("profile", "time each kernel of a compiled model", _running, _threads, _against, _json)
    command("targets", "list the targets that --target knows by name", _json)
    command("completion", "print a script that completes these commands in a shell", _shell)
    return parser


class _PrintCMakeDir(argparse.Action):
    def __call__(self, parser: ArgumentParser, *_: object) -> None:
        print(Path(__file__).parents[1].joinpath("cmake").as_posix())
        parser.exit()


def _model(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=_MODEL)


def _two_models(command: ArgumentParser) -> None:
    command.add_argument("before", metavar="BEFORE", help=f"the original, {_MODEL}")
    command.add_argument("after", metavar="AFTER", help="the rewritten model, or a compiled .vmfb")


def _model_output(command: ArgumentParser) -> None:
    command.add_argument("-o", "--output", metavar="OUT", required=True, help="its extension picks the format")


def _module_output(command: ArgumentParser) -> None:
    command.add_argument("-o", "--output", metavar="OUT.vmfb", help="needed for a module; the IR goes to stdout")
    command.add_argument("--emit", choices=["module", "linalg"], default="module", help="linalg is the lowered IR")
    whole = "keep a language model's logits whole, which takes more memory"
    command.add_argument("--no-block-logits", dest="block_logits", action="store_false", help=whole)


def _planning(command: ArgumentParser) -> None:
    command.add_argument("--target", metavar="NAME|FILE", help="one of `onnx-prism targets`, or a .toml file")
    command.add_argument("--ops", metavar="A,B", help="operators to remove (decompose's default: the losses)")
    command.add_argument("--opset", metavar="N", type=int, help="the opset of the result, from 10 up")
    command.add_argument("--loss-form", choices=["onehot", "gather"], help="default: onehot, or a target's cheapest")
    command.add_argument("--approximate", action="store_true", help="allow approximations where nothing else works")


def _input_shapes(command: ArgumentParser) -> None:
    fixes = "fix the sizes of an input, as in x=1x3x224x224 or x=?x9; repeat it for others"
    _repeated(command, "--input-shape", "NAME=AxB", parsing.shapes, fixes)


def _part(command: ArgumentParser) -> None:
    _input_shapes(command)
    _repeated(command, "--input-value", "NAME=VALUE", parsing.value, "make an input a constant, as in rate=16000")
    _repeated(command, "--outputs", "A,B", parsing.names, "keep only what these values need, and make them the outputs")


def _partial(command: ArgumentParser) -> None:
    command.add_argument("--partial", action="store_true", help="rewrite what can be rewritten, and list the rest")


def _runner(command: ArgumentParser, purpose: str, *, required: bool = False) -> None:
    names = "qnn, rknn, opencv, mnn, tract, tvm, onnxruntime, openvino, onnx-mlir, tensorrt"
    command.add_argument(
        "--on", metavar="RUNNER", required=required, help=f"{purpose}: {names}, or a command in quotes"
    )
    command.add_argument(
        "--python", metavar="PATH", help="the interpreter for which a shipped runner's toolchain is installed"
    )
    longest = "after which a run counts as refused (default: 60, and more for a large model)"
    command.add_argument("--time-limit", metavar="SECONDS", type=parsing.tolerance, help=longest)


def _repairing(command: ArgumentParser) -> None:
    _runner(command, "rewrite until the result is right there")
    command.add_argument("--save-target", metavar="FILE.toml", help="write what the runs have shown as a target")


def _reproducing(command: ArgumentParser) -> None:
    _runner(command, "run AFTER there")
    command.add_argument("--reproducer", metavar="FILE.onnx", help="write the smallest model that shows the fault")


def _probing(command: ArgumentParser) -> None:
    _runner(command, "the toolchain", required=True)
    command.add_argument("-o", "--output", metavar="FILE.toml", required=True, help="the target file to write")
    command.add_argument("--ops", metavar="A,B", help="try only these operators, and take the others for granted")
    command.add_argument("--runs", metavar="N", type=parsing.count, help="about the most models to run (default: 720)")


def _block_logits(command: ArgumentParser) -> None:
    blocks = "compute the last product, the loss and their gradients in a Loop, this many rows at a time"
    command.add_argument("--block-logits", metavar="ROWS", type=int, help=blocks)


def _verify_first(command: ArgumentParser) -> None:
    command.add_argument("--verify", action="store_true", help="write OUT only if it computes what MODEL does")
    _comparing(command)


def _comparing(command: ArgumentParser) -> None:
    command.add_argument("--inputs", metavar="FILE.npz", help="verify on these arrays (default: make valid ones)")
    command.add_argument("--rtol", metavar="R", type=parsing.tolerance, help="relative tolerance (default: by type)")
    command.add_argument("--atol", metavar="A", type=parsing.tolerance, help="absolute tolerance (default: by type)")


def _gradients(command: ArgumentParser) -> None:
    command.add_argument("--of", metavar="NAME", help="the value to differentiate (default: the first output)")
    wrt = "inputs, initializers or layers to differentiate by (default: the weights)"
    _repeated(command, "--wrt", "GLOB,...", parsing.names, wrt)
    _repeated(command, "--frozen", "GLOB,...", parsing.names, "those to leave out")
    as_stored = "take each initializer for one parameter: tie, part and restore none"
    command.add_argument("--weights-as-stored", action="store_true", help=as_stored)
    losses = "first attach a loss: cross-entropy, nll, soft-cross-entropy, kl-div, ctc, mse, l1 or bce-with-logits"
    command.add_argument("--loss", metavar="KIND", help=losses)
    of_loss = "such as axis=-1, ignore_index=0, shift=true or label_smoothing=0.1"
    _repeated(command, "--loss-option", "NAME=VALUE", parsing.setting, of_loss)
    command.add_argument("--optimizer", metavar="KIND", help="also update the weights: sgd or adamw")
    _repeated(
        command,
        "--optimizer-option",
        "NAME=VALUE",
        parsing.setting,
        "such as momentum=0.9, max_grad_norm=1 or accumulate=4",
    )
    of_group = "options for some weights, as in '*.bias:weight_decay=0,lr_scale=2'"
    _repeated(command, "--optimizer-group", "GLOB:NAME=VALUE,...", parsing.group, of_group)
    command.add_argument(
        "--initial-state", metavar="FILE.onnx", help="also write a model whose outputs are the first state"
    )
    _repeated(command, "--lora", "GLOB,...", parsing.names, "train only low-rank adapters beside these layers")
    _repeated(command, "--lora-option", "NAME=VALUE", parsing.setting, "rank (default: 8), alpha (the rank) or seed")
    _repeated(command, "--head", "NAME=VALUE", parsing.setting, "replace the last layer, as in classes=3")
    _repeated(command, "--padding-idx", "TABLE=I", parsing.rows, "row I of an embedding table gets no gradient")
    _repeated(command, "--mask-padding", "TABLE", parsing.names, "also look the padding row up as zeros")
    by_frequency = "divide a row's gradient by how often it is looked up"
    _repeated(command, "--scale-grad-by-freq", "TABLE", parsing.names, by_frequency)


def _running(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a .vmfb, or a model to compile first")
    command.add_argument("--inputs", metavar="FILE.npz", help="arrays named after the model's inputs")


def _threads(command: ArgumentParser) -> None:
    summary = "that the module runs on now, which it does not store (default: one for each core)"
    command.add_argument("--threads", metavar="N", type=parsing.count, help=summary)


def _against(command: ArgumentParser) -> None:
    command.add_argument("--against", choices=["onnxruntime"], help="show its time beside each of ours")


def _results(command: ArgumentParser) -> None:
    command.add_argument("-o", "--output", metavar="FILE.npz", help="store the outputs by name (default: print them)")


def _device(command: ArgumentParser) -> None:
    devices = ["cpu", "cuda", "rocm", "vulkan", "metal"]
    command.add_argument("--device", choices=devices, help="what to compile for (default: cpu)")
    examples = "such as x86-64-v3, aarch64, sm_80 or gfx1100 (default: this processor, or the device's usual one)"
    command.add_argument("--arch", metavar="NAME", help=examples)


def _json(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _shell(command: ArgumentParser) -> None:
    command.add_argument("shell", choices=["bash", "zsh", "fish"])


def _repeated(command: ArgumentParser, flag: str, metavar: str, parse: Callable[[str], Any], summary: str) -> None:
    """Pairs of a name and a value are gathered in a dict, under the keyword that the function has for them."""
    if parse is parsing.names:
        command.add_argument(flag, metavar=metavar, type=parse, action="extend", help=summary)
    else:
        keyword = flag[2:].replace("-", "_") + "s" * (flag not in ("--padding-idx", "--head"))
        command.add_argument(flag, dest=keyword, metavar=metavar, type=parse, action=_Merge, help=summary)


class _Merge(argparse.Action):
    def __call__(self, parser: ArgumentParser, options: argparse.Namespace, pairs: Any, *_: object) -> None:
        setattr(options, self.dest, (getattr(options, self.dest) or {}) | dict(pairs))


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    console = Console(as_json="--json" in words)  # known before parsing, so that a wrong command line gets JSON too

    def run() -> int:
        parser = make_parser()
        if not words:
            parser.print_help(sys.stderr)
            return COMMAND_LINE_AT_FAULT
        options = parser.parse_args(words)
        if options.command == "completion":
            from onnx_prism.cli.parsing import script

            console.show(script(parser, options.shell))
            return DONE
        from onnx_prism.cli import commands

        status: int = getattr(commands, options.command)(options, console)
        return status

    return exit_status("onnx-prism", run, console)
