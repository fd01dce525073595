"""Every format keeps all of a model, or refuses it before anything is written."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_prism
from files.test_preservation import with_every_feature
from onnx_prism.io.model_files import Source
from support import FORMATS, MODELS, model_of, parse, run_onnxruntime

SUFFIXES = [".mlir", ".onnxtext", ".json", ".textproto"]


def with_raw_data(model):
    copy = Source.open(model).model().copy()
    for tensor in copy.tensors():
        raw = numpy_helper.from_array(copy.array(tensor))
        for field in "float_data", "int32_data", "int64_data", "double_data", "uint64_data":
            tensor.ClearField(field)
        tensor.raw_data = raw.raw_data
    return copy.proto


def assert_same(actual, expected):
    """But for how tensors are stored, and for fields that are set to their defaults."""

    def lines(model):
        return [
            x
            for x in str(with_raw_data(model)).splitlines()
            if not re.fullmatch(r' *(domain|name|doc_string|producer_version): ""', x)
        ]

    assert lines(actual) == lines(expected)


def dense_with_every_feature():
    model = with_every_feature()
    model.graph.ClearField("sparse_initializer")
    model.graph.initializer.append(numpy_helper.from_array(np.array([0, 7, 0], "f4"), "sparse"))
    return model


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_feature_is_kept(tmp_path, suffix):
    model = dense_with_every_feature() if suffix == ".onnxtext" else with_every_feature()
    model.metadata_props.add(key="labels", value='["cat",\r\n"größe \\"]')
    model.graph.node[0].doc_string = "two\nlines"
    model.graph.node[2].attribute[0].doc_string = "of an attribute"
    model.functions[0].node[0].metadata_props.add(key="onnx_prism.stop_gradient", value="1")
    model.training_info.add().algorithm.name = "algorithm"
    onnx_prism.save(model, path := tmp_path / f"m{suffix}")
    assert_same(path, model)


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
@pytest.mark.parametrize("name", ["gpt2_dynamo", "bert_legacy", "mlp_ort_training"])
def test_an_exported_model_is_kept(tmp_path, name, suffix):
    onnx_prism.save(MODELS / f"{name}.onnx", path := tmp_path / f"m{suffix}")
    assert_same(path, MODELS / f"{name}.onnx")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_weights_of_every_type_are_kept(tmp_path, suffix):
    arrays = {}
    for name, code in TensorProto.DataType.items()[1:]:
        dtype = helper.tensor_dtype_to_np_dtype(code)
        with np.errstate(all="ignore"):
            numbers = np.array([1 / 3, -2.5, -0.0, 1e-44, 3, -np.inf, np.nan]).astype(dtype)
        arrays[name] = np.array(['"é\\', "a\nb"], object) if dtype.kind == "O" else numbers
    arrays["COMPLEX64"] *= 1 + 2j
    arrays["COMPLEX64"][-2:] = 1j
    arrays["LARGE"] = (np.arange(2001) % 15 - 7).astype(arrays["INT4"].dtype)
    model = model_of([], [], [], 28, arrays)
    onnx_prism.save(model, path := tmp_path / f"m{suffix}")
    assert_same(path, model)
    if suffix == ".onnxtext":  # it is ONNX's own syntax, and needs no comment
        assert_same(onnx.parser.parse_model(path.read_text()), model)


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    newer = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    newer.graph.node[0].MergeFromString(b"\xf8\x07\x01")
    line_ends = model_of([], [], [], 18, {"words": np.array(["a\r\nb"], object)})
    not_utf8 = onnx.ModelProto.FromString(parse("g () => () {}").SerializeToString() + b"\x32\x01\xff")
    cases = [(with_every_feature(), ".onnxtext", "sparse"), (line_ends, ".onnxtext", "words")]
    cases += [(newer, suffix, "does not know") for suffix in SUFFIXES]
    cases += [(not_utf8, suffix, "") for suffix in SUFFIXES]
    for model, suffix, cause in cases:
        with pytest.raises(onnx_prism.Error, match=f"{cause}.*write .onnx"):
            onnx_prism.save(model, tmp_path / f"m{suffix}")
    assert not list(tmp_path.iterdir())


def test_an_edit_of_the_text_wins_and_the_rest_stays(tmp_path):
    model = parse("""g (float[2] x) => (float[2] y) <float[2] w = {1, 2}, float[2] h> {
        h = Mul(x, w) y = Neg(h) }""")
    model.graph.node[1].doc_string = "negated"
    onnx_prism.save(model, path := tmp_path / "m.mlir")
    text = path.read_text().replace("tensor<2x", "tensor<3x").replace("2.000000e+00]", "2.0, 4.0]")
    path.write_text(text.replace("onnx.Mul", "onnx.Add"))
    edited = onnx_prism.decompose(path)
    assert edited.graph.node[1].doc_string == "negated" and not edited.graph.value_info
    np.testing.assert_array_equal(run_onnxruntime(edited, {"x": np.ones(3, "f4")})[0], [-2, -3, -5])


def test_a_damaged_comment_is_an_error_at_its_line(prism):
    onnx_prism.save(dense_with_every_feature(), "m.onnxtext")
    text = Path("m.onnxtext").read_text()
    Path("m.onnxtext").write_text(text[:-3])
    status, _, message = prism("decompose", "m.onnxtext", "-o", "out.onnx")
    assert status == 1 and message.startswith(f"m.onnxtext:{len(text.splitlines())}:") and "damaged" in message


def test_passes_keep_the_metadata(tmp_path):
    from onnx_prism.cli import opt

    onnx.save(model := with_every_feature(), tmp_path / "m.onnx")
    assert opt.main([str(tmp_path / "m.onnx"), "-o", str(tmp_path / "a.mlir")]) == 0
    assert opt.main([str(tmp_path / "a.mlir"), "--decompose-onnx", "-o", str(tmp_path / "b.mlir")]) == 0
    result = Source.open(tmp_path / "b.mlir").model().proto
    assert (result.metadata_props, result.graph.doc_string) == (model.metadata_props, model.graph.doc_string)
    assert "note 3" in [node.doc_string for node in result.graph.node]


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
def test_stored_amendments_are_still_read(suffix):
    assert_same(FORMATS / f"amended{suffix}", dense_with_every_feature())
