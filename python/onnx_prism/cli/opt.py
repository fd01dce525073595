"""The command line of `onnx-prism-opt`. It imports nothing heavy, so that `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence

from onnx_prism import __version__
from onnx_prism.cli.status import exit_status
from prism_passes.errors import UsageError, suggestion

# Each pass's summary and options.
_PASSES = {
    "decompose-onnx": (
        "rewrite operators in simpler ones, as `onnx-prism decompose` does",
        ("target", "ops", "opset", "loss-form"),
    ),
    "recompose-onnx": ("rebuild losses, normalisations, Gelu and softmax gradients", ("ops", "explain")),
    "shape-inference": ("infer the type and shape of each value", ()),
    "canonicalize": ("remove common subexpressions, dead code, Identity and needless Casts", ()),
}
_ALIASES = {"decompose": "decompose-onnx"}


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> int:
        passes, others = _take_passes(sys.argv[1:] if arguments is None else arguments)
        options = _parser().parse_args(others)
        from onnx_prism.cli import pipeline

        return pipeline.run(options, passes)

    return exit_status("onnx-prism-opt", run)


def _take_passes(arguments: Sequence[str]) -> tuple[list[tuple[str, dict[str, str]]], list[str]]:
    """argparse would lose the order of the passes, and take the file after a bare one for its options."""
    passes, others = [], []
    for argument in arguments:
        flag, _, options = argument.partition("=")
        name = _ALIASES.get(flag.lstrip("-"), flag.lstrip("-"))
        if flag.startswith("-") and name in _PASSES:
            passes.append((name, _pass_options(name, options)))
        else:
            others.append(argument)
    return passes, others


def _pass_options(name: str, text: str) -> dict[str, str]:
    known, options = _PASSES[name][1], {}
    for option in text.strip("{}").split():
        key, _, value = option.partition("=")
        if key not in known or not value:
            hint = suggestion(key, known) if key not in known else ""
            takes = f"; it takes {' '.join(f'{each}=...' for each in known) or 'none'}"
            raise UsageError(f"--{name} has no option {option!r}{hint or takes}")
        options[key.replace("-", "_")] = value
    return options


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  --{name:18}{summary}" for name, (summary, _) in _PASSES.items())
    parser = argparse.ArgumentParser(
        prog="onnx-prism-opt",
        usage="%(prog)s [--PASS[=options]]... FILE|- [-o FILE] [--split-input-file] [--verify-diagnostics]",
        description="Run passes on a model, in the order given, and print it in the onnx dialect.",
        epilog=f"passes (--decompose is short for --decompose-onnx):\n{listing}\n\n"
        'example: onnx-prism-opt --decompose-onnx="loss-form=gather" --canonicalize model.onnx',
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="a model; - is standard input")
    parser.add_argument("-o", dest="output", metavar="FILE", default="-", help="default: standard output")
    for flag, summary in (
        ("split-input-file", "handle each part between `// -----` lines on its own"),
        ("verify-diagnostics", "succeed only if the diagnostics are those in expected-* comments"),
    ):
        parser.add_argument(f"--{flag}", f"-{flag}", action="store_true", help=summary)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser
