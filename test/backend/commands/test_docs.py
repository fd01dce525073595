"""The manual's examples run, its links lead somewhere, and it names the whole interface.

test/README.md says what each kind of code block means.
"""

import contextlib
import doctest
import inspect
import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import pytest

import onnx_prism
from onnx_prism.cli import main, opt
from support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "test" / "README.md", *sorted(DOCS.glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
OUR_PROGRAMS = {"onnx-prism": main.main, "onnx-prism-opt": opt.main}
NOT_RUN = {"pip", "onnx-mlir"}  # `tools/dev.py wheel` and test/lit/onnx-mlir run these

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    return [(language, textwrap.dedent(code)) for language, code in CODE_BLOCK.findall(text_of(page))]


def run_program(program, *arguments):
    """The exit status, and stdout and stderr as a terminal shows them."""
    if program not in OUR_PROGRAMS:
        path = shutil.which(program, path=sysconfig.get_path("scripts"))
        assert path, f"the examples cannot run {program}"
        finished = subprocess.run([path, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return finished.returncode, finished.stdout
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = OUR_PROGRAMS[program](arguments)
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def check_command(line, shown="..."):
    without_redirection = line.partition(" > ")[0]
    words = shlex.split(without_redirection, comments=True)
    if words[:2] == ["python3", "tools/dev.py"]:
        assert words[2] in runpy.run_path(ROOT / "tools" / "dev.py")["TASKS"]
    elif words[0] not in NOT_RUN:
        status, output = run_program(*words)
        assert status == (1 if "error:" in shown else 0), f"{line}\n{output}"
        assert doctest.OutputChecker().check_output(shown, output, doctest.ELLIPSIS), f"{line}\n{output}"


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "examples", "test/models":
        shutil.copytree(ROOT / folder, folder)
    onnx_prism.save("examples/classifier.onnxtext", "model.onnx")
    np.savez("batch.npz", features=np.ones((2, 2), np.float32), labels=np.array([0, 2]))


@every_page
@pytest.mark.usefixtures("readers_folder")
def test_examples(page):
    names, registering_rules = {}, []
    for language, code in blocks_of(page):
        if file := re.match(r"(?:#|//) ([\w-]+\.\w+)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "sh":
            for line in code.splitlines():
                check_command(line)
        elif language == "console":
            for exchange in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
                check_command(*exchange.split("\n", 1))
        elif language == "python" and re.search("onnx_prism.rules|prism_passes", code):
            registering_rules.append(code)
        elif language == "python" and "import torch" not in code:  # test/torch runs that one
            exec(code, names)
    if registering_rules:  # in a process of their own, since a rule stays registered
        subprocess.run([sys.executable, "-c", "\n".join(registering_rules)], check=True)


def test_excerpts_are_from_the_source():
    sources = [text_of(file) for file in (ROOT / "passes").rglob("*.py")]
    excerpts = [code for page in PAGES for language, code in blocks_of(page) if language == "py"]
    assert excerpts
    for excerpt in excerpts:
        assert any(excerpt in source for source in sources), excerpt


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text_of(page)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@every_page
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", CODE_BLOCK.sub("", text_of(page)))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        assert not anchor or anchor in anchors_of(linked), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = text_of(ROOT / "README.md")
    assert not [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme]


def test_every_command_and_option_is_documented():
    page = text_of(DOCS / "commands.md")
    overview = run_program("onnx-prism", "--help")[1]
    commands = re.findall(r"^    (\w+)", overview, re.MULTILINE)
    assert commands
    assert not [command for command in commands if f"`{command}" not in page]
    helps = [overview, *(run_program("onnx-prism", command, "--help")[1] for command in commands)]
    option = re.compile(r"--[a-z][a-z-]*")
    assert not set(option.findall("".join(helps))) - set(option.findall(page))


@pytest.mark.parametrize("name", onnx_prism.__all__)
def test_every_public_name_is_documented(name):
    page, public = text_of(DOCS / "api.md"), getattr(onnx_prism, name)
    if inspect.isfunction(public):
        signatures = re.findall(rf"`{name}\((.*?)\)`", page)
        documented = [re.findall(r"(?:^|, )\**(\w+)", signature) for signature in signatures]
        assert list(inspect.signature(public).parameters) in documented
    else:
        members = public.__all__ if inspect.ismodule(public) else vars(public)
        wanted = [name, *(member for member in members if not member.startswith("_"))]
        assert not [each for each in wanted if not re.search(rf"`{each}\b", page)]


def test_the_operator_table_is_current():
    check = "import operator_table as t; assert t.PAGE.read_text(encoding='utf-8') == t.page(), 'run tools/dev.py docs'"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT / "tools", check=True)


def test_the_readme_repeats_figures_of_the_benchmark():
    headline = re.findall(r"\| ([^|]+) \| (\d\.\d\d) \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    measured = (ROOT / "docs" / "performance.md").read_text()
    assert headline
    for peer, ratio in headline:
        assert re.search(rf"\| {re.escape(peer)}[^|]*\|[^|]*\| \*\*{ratio}\*\* \|", measured), (peer, ratio)
