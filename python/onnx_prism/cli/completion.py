"""Completion scripts for shells. They are static, so pressing Tab starts no Python."""

import argparse
from collections.abc import Iterator

import shtab

from prism_passes.targets.files import shipped_names

_FILES = ("model", "output", "before", "after", "inputs", "file")


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    completers = {**dict.fromkeys(_FILES, shtab.FILE), "target": _targets()}
    for action in _actions(parser):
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


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        for command in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _actions(command)
