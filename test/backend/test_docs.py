"""The docs' examples run, and their lists are the registries'."""

import re

import prism_passes.lowering.driver  # noqa: F401
from prism_passes.lowering.registry import lowered_kinds
from prism_passes.rewrite.rule import all_rules
from support import ROOT


def test_the_api_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    exec(example, {})


def test_the_lists_of_operators():
    paragraphs = re.findall(
        r"^These have a .*:\n\n([^.]*)\.", (ROOT / "docs" / "compiling.md").read_text(), re.MULTILINE
    )
    lowered, with_rules = (re.findall(r"\w+", paragraph) for paragraph in paragraphs)
    assert lowered == lowered_kinds()
    assert with_rules == sorted({rule.kind for rule in all_rules()})
