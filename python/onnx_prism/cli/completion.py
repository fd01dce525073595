"""Completion scripts for shells. They are static, so pressing Tab starts no Python."""

import shtab

from onnx_prism.cli.parsing import Parser
from prism_passes.targets.files import shipped_names

_FILES = ("model", "output", "before", "after", "inputs", "file")


def script(parser: Parser, shell: str) -> str:
    completers = {**dict.fromkeys(_FILES, shtab.FILE), "target": _targets()}
    for action in parser.arguments():
        if action.dest in completers:
            vars(action)["complete"] = completers[action.dest]
    return shtab.complete(parser, shell)


def _targets() -> shtab.CompleteType:
    """The shipped names, and files."""
    names = " ".join(shipped_names())
    bash = f'_onnx_prism_targets() {{ compgen -W "{names}" -- "$1"; compgen -d -G "$1*.toml" -- "$1"; }}'
    zsh = f"_onnx_prism_targets() {{ _alternative 'targets:target:({names})' 'files:file:_files -g \"*.toml\"' }}"
    return {
        **dict.fromkeys(("bash", "zsh"), "_onnx_prism_targets"),
        "fish": f"{names} (__fish_complete_suffix .toml)",
        "preamble": {"bash": bash, "zsh": zsh},
    }
