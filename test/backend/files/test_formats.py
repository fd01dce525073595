"""Files in every format, and as people save them."""

import numpy as np
import onnx
import pytest

import onnx_prism
from support import MODELS, ROOT, SCE, assert_close, operators_in, parse, run_onnxruntime
from support.exports import recorded, recorded_feeds

MLP = MODELS / "mlp_dynamo.onnx"
RECORDED = recorded("mlp_dynamo")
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
    (loss,) = run_onnxruntime(result, recorded_feeds("mlp_dynamo"))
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
    feeds = recorded_feeds("mlp_dynamo")
    odd = {name: np.asfortranarray(x.astype(x.dtype.newbyteorder(">"))) for name, x in feeds.items()}
    np.savez_compressed("odd.npz", **odd)
    assert prism("run", MLP, "--inputs", "odd.npz", "-o", "out.npz")[0] == 0
    assert_close(np.load("out.npz")["loss"], RECORDED["loss"], rtol=1e-6)
    verdicts = [
        prism("decompose", MLP, "-o", "m.onnx", "--verify", "--inputs", x) for x in ("odd.npz", MLP.with_suffix(".npz"))
    ]
    assert verdicts[0][0] == 0 and verdicts[0][1].splitlines()[1:] == verdicts[1][1].splitlines()[1:]
