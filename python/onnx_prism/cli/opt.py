"""The command line of `onnx-prism-opt`. It imports nothing heavy, so that `--help` is instant."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnx_prism import __version__
from onnx_prism.cli import values
from onnx_prism.cli.console import Console
from onnx_prism.cli.status import exit_status
from prism_passes.errors import UsageError, suggestion

if TYPE_CHECKING:
    from onnx_prism.cli.pipeline import Pass

_STAGES = ("shape-inference", "canonicalization", "constant-propagation", "decomposition", "recomposition")
# Each pass's summary and options.
_PASSES = {
    "decompose-onnx": (
        "rewrite operators in simpler ones, as `onnx-prism decompose` does",
        ("target", "ops", "opset", "loss-form", "approximate", "input-shape", "enable-conv-to-matmul"),
    ),
    "recompose-onnx": ("rebuild losses, normalisations, Gelu and softmax gradients", ("ops", "explain")),
    "add-log-prob": ("give each cross-entropy its log_prob output", ()),
    "shape-inference": ("infer the type and shape of each value", ()),
    "canonicalize": ("remove common subexpressions, dead code, Identity and needless Casts", ("test-convergence",)),
    "cse": ("remove common subexpressions and dead code", ()),
    "constprop-onnx": ("fold small constants, and the arithmetic on static shapes", ()),
    "onnx-hybrid-transform": ("infer, decompose, recompose, fold and canonicalize", _STAGES),
    "set-onnx-node-name": ("give each node a name of its own", ()),
    "standard-func-return": ("end functions in return, and not onnx.Return", ()),
}
_ALIASES = {"decompose": "decompose-onnx", "simplify-shape-related-ops-onnx": "constprop-onnx"}
_SWITCHES = ("approximate", "enable-conv-to-matmul", "explain", "test-convergence", *_STAGES)
_TRUTHS = {"": True, "true": True, "1": True, "false": False, "0": False}
_FLAGS = {
    "split-input-file": "handle each part between `// -----` lines on its own",
    "verify-diagnostics": "succeed only if the diagnostics are those in expected-* comments",
    "mlir-print-ir-before-all": "print the program to standard error before each pass",
    "mlir-print-ir-after-all": "and after each pass",
    "mlir-timing": "print to standard error how long each pass took",
    "mlir-print-op-generic": "print every operation in generic form",
    "mlir-print-debuginfo": "print where in the text each operation comes from",
    "verify-each": "accepted; the program is always verified after each pass",
    "allow-unregistered-dialect": "accepted; only the onnx dialect is ever read",
    "mlir-disable-threading": "accepted; passes always run on one thread",
}
_ELIDE, _ALSO_DECOMPOSE = "mlir-elide-elementsattrs-if-larger", "decompose-op-in-onnx"
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")


def main(arguments: Sequence[str] | None = None) -> int:
    console = Console()

    def run() -> int:
        passes, others = _take_passes(sys.argv[1:] if arguments is None else arguments)
        options = _parser().parse_args(others)
        from onnx_prism.cli import pipeline

        return pipeline.run(options, passes, console)

    return exit_status("onnx-prism-opt", run, console)


def _take_passes(arguments: Sequence[str]) -> tuple[list["Pass"], list[str]]:
    """argparse would lose the order of the passes, and take the file after a bare one for its options.

    As in LLVM's programs, a flag may have one dash, and a switch a value.
    """
    passes, others = list["Pass"](), list[str]()
    known = [*_PASSES, *_ALIASES, *_FLAGS, _ELIDE, _ALSO_DECOMPOSE, "help", "version"]
    for index, argument in enumerate(arguments):
        if argument == "--":
            return passes, [*others, *arguments[index:]]
        flag, equals, value = argument.partition("=")
        name = _ALIASES.get(flag.lstrip("-"), flag.lstrip("-"))
        if not flag.startswith("-") or (name not in known and not flag.startswith("--")):
            others.append(argument)
        elif name in _PASSES:
            passes.append((name, _pass_options(name, value)))
        elif name in _FLAGS:
            if _truth(f"--{name}", value):
                others.append(f"--{name}")
        elif name in known:
            others.append(f"--{name}{equals}{value}")
        else:
            hint = suggestion(flag, [f"--{each}" for each in known]) or "; see --help"
            raise UsageError(f"there is no pass or flag {flag}{hint}")
    return passes, others


def _truth(name: str, value: str) -> bool:
    if value.lower() not in _TRUTHS:
        raise UsageError(f"{name} is {value!r}, but must be true or false")
    return _TRUTHS[value.lower()]


def _pass_options(name: str, text: str) -> dict[str, Any]:
    known, options = _PASSES[name][1], dict[str, Any]()
    for option in _WORD.findall(text[1:-1] if text.startswith("{") and text.endswith("}") else text):
        key, _, value = option.partition("=")
        value = value[1:-1] if value[:1] + value[-1:] in ('""', "''", "{}") else value
        if key not in known:
            takes = f"; it takes {' '.join(f'{each}=...' for each in known) or 'none'}"
            raise UsageError(f"--{name} has no option {option!r}{suggestion(key, known) or takes}")
        if key in _SWITCHES:
            options[key.replace("-", "_")] = _truth(f"--{name}'s {key}", value)
        elif not value:
            raise UsageError(f"--{name}'s {key} needs a value, as in {key}=...")
        elif key == "input-shape":
            try:
                options.setdefault("input_shapes", {}).update(values.shapes(value))
            except argparse.ArgumentTypeError as error:
                raise UsageError(f"--{name}'s {key}: {error}") from None
        else:
            options[key.replace("-", "_")] = value
    return options


def _parser() -> argparse.ArgumentParser:
    listing = ""
    for name, (summary, options) in _PASSES.items():
        listing += f"  --{name:23}{summary}\n"
        if options:
            listing += f"{'':27}options: {', '.join(options)}\n"
    parser = argparse.ArgumentParser(
        prog="onnx-prism-opt",
        usage="%(prog)s [--PASS[=options]]... FILE|- [-o FILE] [--split-input-file] [--verify-diagnostics]",
        description="Run passes on a model, in the order given, and print it in the onnx dialect.",
        epilog=f"passes (--decompose is short for --decompose-onnx):\n{listing}\n"
        'example: onnx-prism-opt --decompose-onnx="loss-form=gather" --canonicalize model.onnx',
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="a model; - is standard input")
    parser.add_argument("-o", dest="output", metavar="FILE", default="-", help="default: standard output")
    for flag, summary in _FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=summary)
    parser.add_argument(
        f"--{_ELIDE}",
        dest="largest_constant",
        metavar="N",
        type=values.count,
        help="leave out the data of larger constants",
    )
    also = "operators that --decompose-onnx removes as well"
    parser.add_argument(f"--{_ALSO_DECOMPOSE}", dest="also_ops", metavar="A,B", action="append", default=[], help=also)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser
