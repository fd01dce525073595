"""Mutations of our own files and options: each ends in a result or in an error of ours, with no crash or hang."""

import contextlib
import io
import random
import re
import warnings

import pytest

import onnx_prism
from onnx_prism.cli import main, opt
from prism_passes.targets.files import load_target
from support import FORMATS, ONNX_MLIR_TEXT, ROOT, slow_unless

TEXTS = [
    part
    for path in sorted([*(ROOT / "test" / "lit").rglob("*.mlir"), *ONNX_MLIR_TEXT.glob("*.mlir")])
    for part in re.sub(r"(?m)^ *// (?!-----).*\n", "", path.read_text()).split("// -----")
    if "func.func" in part
]
TOKEN = re.compile(r'"[^"\n]*"|[%#!@^]?[A-Za-z_][\w.]*|%?\d+|\s+|.')
ODD = [
    *'()[]{}<>,:="\\*?x%@#!^\0é\n',
    *("<{", "}>", "//", "->", "none", "true", "loc(", "dense<>", "{value}", '""', '"\\FF"', "[]", "tensor<*xf32>"),
    *("0", "-1", "65", "2147483648", "9223372036854775807", "9" * 5000, "1e999", "0x7FC00000"),
]
FLAGS = [
    "",
    "--shape-inference",
    "--canonicalize",
    "--decompose=target=core",
    "--decompose=opset=11",
    "--recompose-onnx",
    "--constprop-onnx",
    "--add-log-prob",
    "--mlir-print-op-generic",
]
SEEDS = slow_unless([0], range(20))


def kind_of(token):
    return "0" if token[0].isdigit() else "a" if token[0].isalpha() else token[0]


def mutated(text, other, chance):
    """Most edits put a token in the place of one of its kind, so that the result gets past the parser."""
    tokens, pool = TOKEN.findall(text), TOKEN.findall(text + other)
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        index = chance.choice([i for i, token in enumerate(tokens) if token.strip()] or [0])
        alike = [token for token in pool + ODD if kind_of(token) == kind_of(tokens[index] or " ")] or ODD
        match chance.randrange(10):
            case 0:
                tokens[index : index + chance.randrange(1, 9)] = [" "]
            case 1:
                tokens.insert(index, chance.choice(ODD))
            case 2:
                lines = "".join(tokens).split("\n")
                lines.insert(chance.randrange(len(lines)), chance.choice([*lines, *other.split("\n")]))
                tokens = TOKEN.findall("\n".join(lines))
            case 3 | 4 | 5:
                old, new = tokens[index], chance.choice(alike)
                tokens = [new if token == old else token for token in tokens]
            case _:
                tokens[index] = chance.choice(alike)
    return "".join(tokens)


def status_of(program, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = program.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    assert status == 0 or errors.getvalue()
    return status, output.getvalue()


def try_text(path, flags):
    status, printed = status_of(opt, *flags.split(), path)
    assert status in (0, 1)
    with contextlib.suppress(onnx_prism.Error), warnings.catch_warnings(action="ignore"):
        onnx_prism.decompose(path)
    if status == 0:
        again = path.with_name("again.mlir")
        again.write_text(printed, "utf-8")
        assert status_of(opt, again)[0] == 0
    return status


@pytest.mark.parametrize("seed", SEEDS)
def test_text(seed, tmp_path):
    chance, path, statuses = random.Random(seed), tmp_path / "mutated.mlir", []
    for _ in range(400):
        path.write_text(mutated(*chance.sample(TEXTS, 2), chance), "utf-8")
        statuses.append(try_text(path, chance.choice(FLAGS)))
    assert 20 < statuses.count(0) < 380


def mutated_bytes(data, chance):
    edited = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        index = chance.randrange(len(edited))
        edited[index] = chance.choice([0, 1, 2, 7, 127, 255, edited[index] ^ 1, chance.choice(edited)])
    return bytes(edited)


@pytest.mark.parametrize("seed", SEEDS)
def test_binary_models(seed, tmp_path):
    chance, path, statuses = random.Random(seed), tmp_path / "mutated.onnx", []
    models = [file.read_bytes() for file in sorted(ONNX_MLIR_TEXT.glob("*.onnx"))]
    for _ in range(300):
        path.write_bytes(mutated_bytes(chance.choice(models), chance))
        output = tmp_path / chance.choice(["out.onnx", "out.mlir"])
        options = chance.choice([[], ["--target", "core"], ["--opset", "13"]])
        statuses.append(status_of(main, "decompose", path, "-o", output, *options)[0])
    assert set(statuses) == {0, 1}


@pytest.mark.parametrize("seed", SEEDS)
def test_target_files(seed, tmp_path):
    chance, path, loaded = random.Random(seed), tmp_path / "mutated.toml", 0
    (tmp_path / "base.toml").write_text((FORMATS / "base.toml").read_text())
    text = (FORMATS / "format1.toml").read_text()
    for _ in range(150):
        path.write_text(mutated(text, "", chance), "utf-8")
        with contextlib.suppress(onnx_prism.Error):
            loaded += bool(load_target(path))
    assert 0 < loaded < 150


@pytest.mark.parametrize("seed", SEEDS)
def test_options(seed):
    chance, model, statuses = random.Random(seed), ONNX_MLIR_TEXT / "sce_plain.mlir", set()
    flags = [
        "--decompose-onnx=target=core opset=13 loss-form=gather approximate=true",
        "--decompose-onnx={ops=Softmax,Gemm input-shape='x=2x3,t=2'}",
        "--recompose-onnx=ops=Gelu explain=1",
        "--onnx-hybrid-transform=decomposition=false",
        "--mlir-elide-elementsattrs-if-larger=4",
        "--decompose-op-in-onnx=HardSwish",
    ]
    for _ in range(150):
        flag, other = chance.sample(flags, 2)
        name, _, options = flag.partition("=")
        argument = f"{name}={mutated(options, other, chance)}".replace("\0", "")  # no shell can pass that
        statuses.add(status_of(opt, argument, model)[0])
    assert {0, 2} <= statuses <= {0, 1, 2}


def test_an_attribute_may_be_named_like_an_operation(tmp_path):
    path = tmp_path / "named.mlir"
    path.write_text((ONNX_MLIR_TEXT / "sce_plain.mlir").read_text().replace("reduction =", "onnx.Return ="))
    assert try_text(path, "") == 0


def test_an_opset_too_long_for_python_to_convert():
    with pytest.raises(onnx_prism.Error, match="must be from"):
        onnx_prism.decompose(ONNX_MLIR_TEXT / "sce_plain.mlir", opset="9" * 5000)
