""".mlir text: as earlier versions printed it, as onnx-mlir writes and reads it, and as people save it."""

import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_prism
from onnx_prism.cli import opt
from support import (
    FORMATS,
    MODELS,
    assert_close,
    assert_same_outputs,
    operators_in,
    parse,
    run_onnxruntime,
    slow_unless,
)
from support.exports import (
    recorded_feeds,
)
from support.random_graphs import INPUTS, RandomGraph
from support.text import read_text

FORMAT_1 = FORMATS / "format1.mlir"
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
T = "tensor<?x3x4xf32>"
needs_onnx_mlir = pytest.mark.skipif(not shutil.which("onnx-mlir-opt"), reason="onnx-mlir is not on PATH")


def function(body, result="tensor<*xf32>"):
    return f"func.func @main_graph(%x: {T}) -> {result} {{\n{body}\nonnx.Return %y : {result}\n}}"


def printed(model, folder, *flags):
    onnx.save(model, folder / "model.onnx")
    assert opt.main([*flags, str(folder / "model.onnx"), "-o", str(folder / "model.mlir")]) == 0
    return (folder / "model.mlir").read_text()


def test_format_1_still_opens():
    feeds = {"x": np.zeros((1, 2, 2), "f4"), "c": np.array(True)}
    y, z, count, mask, negated = run_onnxruntime(read_text(FORMAT_1.read_text()), feeds)
    assert_close(y, np.full((1, 2, 2), np.log(0.25) / 2), rtol=1e-6)
    assert (z.any(), count, negated.tolist()) == (False, 4, [0, 0, -7, 0])
    np.testing.assert_array_equal(mask, np.arange(130) % 3 == 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("format = 1", "format = 2", "newer onnx-prism"), ("ai.onnx = 11", "ai.onnx = 99", "opset 99 is newer")],
)
def test_newer_text_is_refused(old, new, message):
    with pytest.raises(onnx_prism.Error, match=message):
        read_text(FORMAT_1.read_text().replace(old, new))


MEANINGS = {
    "Dim": (
        f"""%n = "onnx.Dim"(%x) {{axis = 0 : si64}} : ({T}) -> tensor<1xi64>
        "onnx.DimGroup"(%x) {{axis = 0 : si64, group_id = 1 : si64}} : ({T}) -> ()
        %y = "onnx.Cast"(%n) {{to = f32}} : (tensor<1xi64>) -> tensor<*xf32>""",
        [2],
    ),
    "RMSLayerNormalization": (
        f"""%s = onnx.Constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
        %y, %i = "onnx.RMSLayerNormalization"(%x, %s, %s) {{epsilon = 0.5 : f32}}
            : ({T}, tensor<4xf32>, tensor<4xf32>) -> (tensor<*xf32>, none)""",
        (X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.5) + 1) * [1, 2, 3, 4],
    ),
    "ConcatShapeTranspose": (
        f"""%shape, %t = "onnx.ConcatShapeTranspose"(%x, %x)
            {{axis = 1 : si64, start = 1 : si64, end = 2 : si64, perm = [2, 0, 1]}}
            : ({T}, {T}) -> (tensor<*xi64>, tensor<*xf32>)
        %f = "onnx.Cast"(%shape) {{to = f32}} : (tensor<*xi64>) -> tensor<*xf32>
        %y = "onnx.Add"(%t, %f) : (tensor<*xf32>, tensor<*xf32>) -> tensor<*xf32>""",
        np.concatenate([X, X], 1).transpose(2, 0, 1) + 6,
    ),
    "names of several opsets": (
        f"""%none = "onnx.NoValue"() : () -> none
        %mean = "onnx.ReduceMeanV13"(%x) {{axes = [1]}} : ({T}) -> tensor<*xf32>
        %sum = "onnx.ReduceSumV11"(%mean) {{axes = [0]}} : (tensor<*xf32>) -> tensor<*xf32>
        %a, %y = "onnx.Split"(%sum, %none) {{axis = 2 : si64}}
            : (tensor<*xf32>, none) -> (tensor<*xf32>, tensor<*xf32>)""",
        X.mean(1, keepdims=True).sum(0, keepdims=True)[..., 2:],
    ),
    "an attribute newer than a name": (
        f"""%a = "onnx.SoftmaxV11"(%x) {{axis = 1 : si64}} : ({T}) -> {T}
        %shape = "onnx.Shape"(%a) {{start = 2 : si64}} : ({T}) -> tensor<1xi64>
        %f = "onnx.Cast"(%shape) {{to = f32}} : (tensor<1xi64>) -> tensor<1xf32>
        %y = "onnx.Mul"(%a, %f) : ({T}, tensor<1xf32>) -> tensor<*xf32>""",
        np.exp(X) / np.exp(X).sum((1, 2), keepdims=True) * 4,
    ),
    "broadcasting at an axis": (
        f"""%b = onnx.Constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
        %y = "onnx.Mul"(%x, %b) {{axis = 1 : si64, broadcast = 1 : si64}} : ({T}, tensor<3xf32>) -> tensor<*xf32>""",
        X * [[1], [2], [3]],
    ),
    "a deprecated operator": (
        f"""%s = onnx.Constant dense<[1.0, 1.0, 2.0]> : tensor<3xf32>
        %y = "onnx.Upsample"(%x, %s) : ({T}, tensor<3xf32>) -> tensor<*xf32>""",
        X.repeat(2, 2),
    ),
    "a deprecated operator beside a newer one": (
        f"""%s = onnx.Constant dense<[1.0, 1.0, 2.0]> : tensor<3xf32>
        %u = "onnx.Upsample"(%x, %s) : ({T}, tensor<3xf32>) -> tensor<*xf32>
        %y = "onnx.Trilu"(%u) : (tensor<*xf32>) -> tensor<*xf32>""",
        np.triu(X.repeat(2, 2)),
    ),
    "scalars of shape [1]": (
        f"""%r = onnx.Constant dense<0.5> : tensor<1xf32>
        %t = onnx.Constant dense<false> : tensor<1xi1>
        %y, %m = "onnx.Dropout"(%x, %r, %t) {{ratio = 0.1 : f32}}
            : ({T}, tensor<1xf32>, tensor<1xi1>) -> (tensor<*xf32>, none)""",
        X,
    ),
    "sparse and disposable constants": (
        """%a = onnx.Constant sparse<[[1, 0], [0, 1]], [3.0, 5.0]> : tensor<2x2xf32>
        %b = "onnx.Constant"() <{value = #onnx.dense_disposable<1:"0x0000803F00000040"> : tensor<2xf32> // 1, 2
            }> : () -> tensor<2xf32>
        %y = "onnx.Add"(%a, %b) : (tensor<2x2xf32>, tensor<2xf32>) -> tensor<*xf32>""",
        [[1, 7], [4, 2]],
    ),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_onnx_mlirs_own_spellings_become_onnx(name):
    body, expected = MEANINGS[name]
    assert_close(run_onnxruntime(read_text(function(body)), {"input_0": X})[0], expected, rtol=1e-5, atol=1e-6)


def test_what_is_internal_to_onnx_mlir_is_refused_by_name():
    with pytest.raises(onnx_prism.Error, match=r"model.mlir:2:6: .*LayoutTransform.*internal to onnx-mlir"):
        read_text(function(f'%y = "onnx.LayoutTransform"(%x) : ({T}) -> tensor<*xf32>'))


def test_the_entry_point_picks_the_model():
    first, second = (function(f'%y = "onnx.{kind}"(%x) : ({T}) -> tensor<*xf32>') for kind in ("Neg", "Abs"))
    text = f'{first}\n{second.replace("main_graph", "other")}\n"onnx.EntryPoint"() {{func = @other}} : () -> ()'
    assert operators_in(read_text(text)) == {"Abs"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(encoding, tmp_path):
    text = f"""// größe
        func.func @模型(%größe: {T} {{onnx.name = "größe"}}) -> ({T} {{onnx.name = "結果"}}) {{
        \t%結果 = "onnx.Neg"(%größe) {{onnx_node_name = "é"}} : ({T}) -> {T}
        \tonnx.Return %結果 : {T}
        }}"""
    path = tmp_path / "my model.MLIR"
    path.write_text(text, encoding, newline="\r\n")
    (node,) = onnx_prism.decompose(path).graph.node
    assert node == helper.make_node("Neg", ["größe"], ["結果"], "é")


@pytest.mark.parametrize(
    ("line", "culprit", "message"),
    [
        (f'%é = "onnx.Elu"(%x) <{{alpha = 1.0 : f32}}> : ({T}) -> oops', " oops", "expected non-function type"),
        (f'%y = "onnx.Neg"(%z) : ({T}) -> {T} loc("train.py":70:1)', "%z", "undeclared SSA value"),
        ("%y = onnx.Constant dense<[1, oops]> : tensor<2xi64>", "oops", "expected element literal"),
        ("%y = onnx.constant dense<1> : tensor<i64>", "onnx.", "did you mean 'onnx.Constant'"),
        (f"%y = onnx.Relu %x : {T}", "onnx.", 'write an operator as "onnx.Relu"'),
        (f'%y = "onnx.RELU"(%x) : ({T}) -> {T} loc("train.py":70:1)', '"onnx.', "did you mean 'Relu'"),
        (f"%y = onnx.Constant dense_resource<__elided__> : {T}", "onnx.", "elided"),
        (f'%y = "onnx.\\FF"(%x) : ({T}) -> {T}', '"onnx.', "cannot hold an escape"),
    ],
)
def test_an_error_points_at_the_users_own_line_and_column(line, culprit, message):
    with pytest.raises(onnx_prism.Error, match=re.escape(message)) as raised:
        read_text(function(line, T))
    assert str(raised.value).startswith(f"model.mlir:2:{line.index(culprit) + 1}: error:")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no function"),
        (b"module {", "expected"),
        (b"\x08\x07\xff\xfe\x80", "not text"),
        (b"<!DOCTYPE html>", "web"),
    ],
)
def test_bad_files_get_one_message(prism, tmp_path, contents, message):
    (tmp_path / "bad.mlir").write_bytes(contents)
    status, _, said = prism("decompose", "bad.mlir", "-o", "out.onnx")
    (line,) = said.splitlines()
    assert status == 1 and line.startswith("bad.mlir") and message in line


def oddities():
    """What ONNX writes in one way and onnx-mlir in another."""
    model = parse(
        """g (float[N,3,4] x) => (float[N,1,2] y, bool[2,65] flags) {
            kept, mask = Dropout<ratio = 0.2>(x)
            part = Slice<starts = [1], ends = [2], axes = [1]>(kept)
            top, indices = TopK<k = 2>(part)
            y = local.Twice(top)
            flags = Not(bools)
        }
        <domain: "local", opset_import: ["": 9]> Twice (x) => (y) { y = Add(x, x) }""",
        opset=9,
    )
    model.graph.initializer.append(numpy_helper.from_array(np.arange(130).reshape(2, 65) % 3 == 0, "bools"))
    return model


@pytest.mark.parametrize("flags", [[], ["--mlir-print-op-generic"], ["--mlir-print-debuginfo"]])
def test_what_is_printed_for_onnx_mlir_reads_back(flags, tmp_path):
    text = printed(oddities(), tmp_path, *flags)
    assert "dense<[[true, false, false, true" in text
    assert not re.search("Unknown|Custom", text)
    assert_same_outputs(run_onnxruntime(read_text(text), {"x": X}), run_onnxruntime(oddities(), {"x": X}), rtol=0)


@needs_onnx_mlir
@pytest.mark.parametrize("step", [onnx.load, onnx_prism.decompose, onnx_prism.grad, None])
def test_onnx_mlir_reads_what_is_printed(step, tmp_path):
    text = printed(step(MODELS / "gpt2_dynamo.onnx") if step else oddities(), tmp_path)
    subprocess.run(["onnx-mlir-opt"], input=text, text=True, stdout=subprocess.DEVNULL, check=True)


@needs_onnx_mlir
@pytest.mark.parametrize("level", ["--EmitONNXBasic", "--EmitONNXIR"])
def test_a_model_that_onnx_mlir_prints_keeps_its_results(level, tmp_path):
    model = onnx_prism.decompose(MODELS / "llama_dynamo.onnx", target="onnx-mlir")
    onnx.save(model, tmp_path / "model.onnx")
    subprocess.run(["onnx-mlir", level, tmp_path / "model.onnx"], check=True)
    feeds = recorded_feeds("llama_dynamo")
    restored = read_text((tmp_path / "model.onnx.mlir").read_text())
    assert_same_outputs(run_onnxruntime(restored, feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", slow_unless([0, 1, 3], range(60)))
def test_random_graphs_round_trip_and_decompose_once_and_for_all(seed, tmp_path):
    graph = RandomGraph(seed, node_count=15)
    model = graph.model()
    assert onnx_prism.decompose(model) == model
    restored = read_text(text := printed(model, tmp_path))
    assert printed(restored, tmp_path) == text
    core = onnx_prism.decompose(restored, target="core")
    assert onnx_prism.decompose(core, target="core") == core
    simplified = read_text(printed(core, tmp_path, "--onnx-hybrid-transform"))
    for sample in graph.samples:
        feeds, expected = {name: sample[name] for name in INPUTS}, [sample[info.name] for info in model.graph.output]
        assert_same_outputs(run_onnxruntime(restored, feeds), expected, rtol=0)
        for rewritten in core, simplified:
            assert_same_outputs(run_onnxruntime(rewritten, feeds), expected, rtol=1e-4, atol=1e-4)
