"""Files as people save them, and bad files."""

import pickle
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnx_prism
from support import MODELS, ROOT, SCE, assert_close, operators_in, parse, run_onnxruntime

MLP = MODELS / "mlp_dynamo.onnx"
RECORDED = dict(np.load(MODELS / "mlp_dynamo.npz"))
BRANCHING = """If(c) <then_branch = t () => (float[2,3] r) { r = Neg(s) s = Abs(y) },
                      else_branch = e () => (float[2,3] q) { q = Exp(x) }>"""
SAVED_AS = {
    "a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t").encode(),
}


@pytest.mark.parametrize("name", ["m.mlir", "m.onnxtext", "m.json", "m.textproto", "with space.ONNX"])
def test_the_extension_picks_the_format(prism, name):
    assert prism("decompose", MLP, "-o", name, "--ops", "Gemm")[0] == 0
    assert prism("decompose", name, "-o", "out.onnx", "--verify")[0] == 0
    result = onnx.load("out.onnx")
    assert SCE not in operators_in(result)
    (loss,) = run_onnxruntime(result, {name: RECORDED[name] for name in ("x", "labels")})
    assert_close(loss, RECORDED["loss"], rtol=1e-6)


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=list(SAVED_AS))
@pytest.mark.parametrize("suffix", [".mlir", ".onnxtext", ".json", ".textproto"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, suffix, save):
    model = parse(f'g (float[N,3] "größe", int64[N] t) => (float "损失") {{ "损失" = {SCE}("größe", t) }}')
    onnx_prism.save(model, plain := tmp_path / f"plain{suffix}")
    (saved := tmp_path / f"mon modèle{suffix.upper()}").write_bytes(save(plain.read_text("utf-8")))
    result = onnx_prism.decompose(saved)
    assert result == onnx_prism.decompose(plain)
    assert (result.graph.input[0].name, result.graph.output[0].name) == ("größe", "损失")


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=list(SAVED_AS))
def test_a_target_file_reads_the_same_however_it_was_saved(tmp_path, save):
    core = ROOT / "passes" / "prism_passes" / "targets" / "shipped" / "core.toml"
    (saved := tmp_path / "ma puce préférée.TOML").write_bytes(save("# été\n" + core.read_text("utf-8")))
    assert onnx_prism.decompose(MLP, target=str(saved)) == onnx_prism.decompose(MLP, target="core")


def test_onnx_text_takes_any_name_without_quotes(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18], doc_string: "été">  # naïve\ng (float größe) => (float 损失)'
    (tmp_path / "m.onnxtext").write_text(text + " { 损失\N{NO-BREAK SPACE}= Neg(größe) }", "utf-8")
    model = onnx_prism.decompose(tmp_path / "m.onnxtext")
    assert (model.doc_string, *model.graph.node[0].input, *model.graph.node[0].output) == ("été", "größe", "损失")


def test_fortran_ordered_and_big_endian_inputs_give_the_same_result(prism):
    odd = {
        name: np.asfortranarray(x.astype(x.dtype.newbyteorder(">")))
        for name in ("x", "labels")
        for x in [RECORDED[name]]
    }
    np.savez_compressed("odd.npz", **odd)
    assert prism("run", MLP, "--inputs", "odd.npz", "-o", "out.npz")[0] == 0
    assert_close(np.load("out.npz")["loss"], RECORDED["loss"], rtol=1e-6)
    verdicts = [
        prism("decompose", MLP, "-o", "m.onnx", "--verify", "--inputs", x) for x in ("odd.npz", MLP.with_suffix(".npz"))
    ]
    assert verdicts[0][0] == 0 and verdicts[0][1].splitlines()[1:] == verdicts[1][1].splitlines()[1:]


def test_onnx_text_says_what_it_cannot_hold(prism):
    model = onnx.load(MLP)
    model.graph.node[0].doc_string = "the first layer"
    with pytest.warns(UserWarning, match="no doc strings or metadata"):
        onnx_prism.save(model, "m.onnxtext")
    model.graph.sparse_initializer.add(dims=[4], values={"name": "s", "data_type": 1, "dims": [0]})
    with pytest.raises(onnx_prism.Error, match="sparse"):
        onnx_prism.save(model, "sparse.onnxtext")
    assert not Path("sparse.onnxtext").exists()


def test_an_operator_in_the_wrong_case_gets_a_suggestion(prism):
    Path("m.onnx").write_bytes(serialized("y = relu(x)"))
    for options in [], ["--target", "core"]:
        assert "did you mean 'Relu'?" in prism("decompose", "m.onnx", "-o", "out.onnx", *options)[2]


def test_nodes_out_of_order_are_sorted():
    model = onnx.load(MODELS / "gpt2_dynamo.onnx")
    nodes = random.Random(0).sample(list(model.graph.node), len(model.graph.node))
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output, model.graph.initializer)
    )
    onnx.checker.check_model(result := onnx_prism.decompose(model))
    recorded = np.load(MODELS / "gpt2_dynamo.npz")
    loss = run_onnxruntime(result, {info.name: recorded[info.name] for info in model.graph.input})[0]
    assert_close(loss, recorded["loss"], rtol=1e-5)


def test_sorting_reaches_subgraphs_and_functions_and_moves_only_what_it_must():
    model = parse(f"""g (float[2,3] x, bool c) => (float[2,3] a) {{
        u = Sin(x) a = {BRANCHING} v = Cos(x) y = local.F(x) }}
        <domain: "local", opset_import: ["": 18]> F (i) => (o) {{ o = Neg(h) h = Relu(i) }}""")
    onnx.checker.check_model(result := onnx_prism.decompose(model))
    assert [node.op_type for node in result.graph.node] == ["Sin", "F", "If", "Cos"]


def test_sorting_a_long_chain_meets_no_recursion_limit():
    steps = [f"x{index + 1} = Neg(x{index})" for index in range(3000)]
    ordered, backwards = (parse(f"g (float x0) => (float x3000) {{ {' '.join(x)} }}") for x in (steps, steps[::-1]))
    assert onnx_prism.decompose(backwards) == ordered


def serialized(body, opset=18):
    return parse(f"g (float[2,3] x, int64[2] t) => (float y) {{ {body} }}", opset).SerializeToString()


def with_weight(tensor):
    model = onnx.ModelProto.FromString(serialized("y = Relu(x)"))
    model.graph.initializer.append(tensor)
    return model.SerializeToString()


@pytest.mark.parametrize(
    "command", [["decompose"], ["decompose", "--target", "core"], ["grad", "--wrt", "x"]], ids=" ".join
)
@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", MLP.read_bytes()[:900], "truncated"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
        ("m.onnx", b"PK\x03\x04", "PyTorch checkpoint"),
        ("m.onnx", serialized("[n] y = Relu(ghost)"), "node 'n' (Relu) reads 'ghost'"),
        ("m.onnx", pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
        ("m.onnx", b'\x20\0\0\0\0\0\0\0{"weight": {', "safetensors"),
        ("m.onnx", b"\xef\xbb\xbf\n<html lang=en>", "web page"),
        ("m.onnx", b"Entry not found", "this is text"),
        ("m.onnx", serialized("[p] a = Add(x, y) [q] y = Relu(a)"), "cycle: 'p' (Add) needs 'q' (Relu) needs 'p'"),
        ("m.onnx", serialized("y = Relu(y)"), "cycle"),
        ("m.onnx", serialized(f"c = IsNaN(x) a = {BRANCHING} y = Relu(a)"), "cycle"),
        ("m.onnx", serialized("a = Relu(x)"), "output reads 'y'"),
        ("m.onnx", serialized("y = Relu(x) y = Neg(x)"), "defined twice"),
        ("m.onnx", serialized(f"y = {SCE}(x, x)"), "'labels' is tensor(float)"),
        ("m.onnx", with_weight(TensorProto(name="w", data_type=1, dims=[2000], raw_data=b"1234")), "tensor 'w'"),
        ("m.onnx", with_weight(TensorProto(name="w", data_type=1, dims=[2000], float_data=[1])), "tensor 'w'"),
        ("m.onnx", serialized("y = Relu(x)", 99), "opset 99"),
        ("m.onnx", serialized(f'[n] y = {SCE}<reduction="avg">(x, t)'), f"node 'n' ({SCE}): reduction is 'avg'"),
        ("m.onnx", serialized(f"y = {SCE}(x, t)", 11), "computes 'y': needs opset 12"),
        ("m.onnx", serialized(f"f = Flatten(t) [n] y = {SCE}(x, f)"), "the labels have shape [2, 1]"),
        ("m.onnx", serialized("h = Relu(x) [n] y = MatMul(h, x)"), "node 'n' (MatMul): Incompatible dimensions"),
        ("m.onnx", serialized("h = Relu(x) [n] y = Conv(h, x)"), "node 'n' (Conv)"),
        ("m.onnx", serialized("h = IsNaN(x) [n] y = Add(x, h)"), "node 'n' (Add)"),
        ("m.onnx", serialized("y = Cast<to=99>(x)"), "'to' is 99"),
        ("m.onnx", serialized("y = Elu<alpha=1.0>(x)").replace(b"alpha", b"\xffalph"), "malformed"),
        ("m.onnx", serialized("y = Relu(x)").replace(b"local", b"\xffocal"), "malformed"),
        ("m.onnxtext", b"<ir_version: 8>\ng (float x) => {", "m.onnxtext:2:"),
        ("m.json", b"{", "m.json"),
        ("m.mlir", b"func.func @main_graph( {", "m.mlir:1:"),
        ("m.mlir", b"", "no function"),
        ("m.mlir", b"[" * 10_000, "m.mlir:1:101"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_gets_one_line(prism, tmp_path, command, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    status, printed, message = prism(*command, name, "-o", "out.onnx")
    assert (status, printed, message.count("\n")) == (1, "", 1)
    assert message.startswith(name) and cause in message
    assert not (tmp_path / "out.onnx").exists()
