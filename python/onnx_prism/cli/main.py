"""The program `onnx-prism`. It imports what a command needs only once the command line is read."""

import sys
from collections.abc import Sequence

from onnx_prism.cli.console import Console
from onnx_prism.cli.options import make_parser
from onnx_prism.cli.status import COMMAND_LINE_AT_FAULT, DONE, exit_status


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
            from onnx_prism.cli.completion import script

            console.show(script(parser, options.shell))
            return DONE
        from onnx_prism.cli import commands

        status: int = getattr(commands, options.command)(options, console)
        return status

    return exit_status("onnx-prism", run, console)
