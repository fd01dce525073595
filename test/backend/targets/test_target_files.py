"""The format of target files: what each condition means, and what each mistake says."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from prism_passes.dialect import operators
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite.call import Call, Operand
from prism_passes.targets.entries import CONDITION_KEYS, split_name
from prism_passes.targets.files import load_target, shipped_names
from support import FORMATS, ROOT


def tensor(*shape, dtype="f4"):
    return Operand(TensorType(np.dtype(dtype), shape))


def weight(*shape):
    return Operand(TensorType(np.dtype("f4"), shape), is_constant=True)


def constant(value):
    return Operand.of(TensorType.of_array(np.array(value)), np.array(value))


def operator(name, opset=18):
    return operators.operator(*split_name(name), opset)


def call(name, *operands, opset=18, outputs=1, **attributes):
    protos = [helper.make_attribute(key, value) for key, value in attributes.items()]
    return Call.of(operator(name, opset), protos, operands, [True] * outputs)


def load(folder, text, name="t.toml"):
    (folder / name).write_text(text)
    return load_target(folder / name)


X, IMAGE, LONG = tensor(2, 3), tensor(1, 2, 8, 8), tensor(2, 3, dtype="i8")
UNRANKED = Operand(TensorType(np.dtype("f4")))
STATISTICS = [weight(2)] * 4

OBJECTIONS = [
    (call("Relu", X), None),
    (call("Relu", IMAGE), "is not supported: the chip has three axes"),
    (call("Exp", X), "is not supported"),
    (call("Foo", X), None),
    (call("com.example.Plugin", X, opset=1), None),
    (call("com.example.Relu", X, opset=1), "is not supported"),
    (call("Add", X, tensor(3)), None),
    (call("Add", LONG, LONG), "is not supported for int64"),
    (call("Where", tensor(3, dtype="?"), X, X), None),
    (call("Where", tensor(3, dtype="?"), LONG, LONG), "is not supported for int64"),
    (call("Gather", X, LONG), None),
    (call("Equal", X, X), None),
    (call("Cast", X, to=TensorProto.INT32), None),
    (call("Cast", X, to=TensorProto.DOUBLE), "is not supported for float64"),
    (call("Pow", X, constant(2)), None),
    (call("Pow", X, X), "is not supported for float32 in 'Y'"),
    (call("Pow", X, LONG), "needs 'Y' to have rank 0"),
    (call("Conv", IMAGE, weight(64, 2, 3, 3), dilations=[1, 1]), None),
    (call("Conv", IMAGE, weight(64, 2, 3, 3), dilations=[1, 2]), "needs 'dilations' to be 1"),
    (call("Conv", IMAGE, weight(2, 2, 3, 3), auto_pad="SAME_UPPER"), "needs 'auto_pad' to be 'NOTSET' or 'VALID'"),
    (call("Conv", IMAGE, tensor(64, 2, 3, 3)), "needs a constant 'W'"),
    (call("Conv", UNRANKED, weight(64, 2, 3, 3)), "needs input 0 to have rank 3 to 4"),
    (call("ReduceSum", IMAGE, constant([2, 3])), None),
    (call("ReduceSum", IMAGE, opset=11, axes=[2, 3]), None),
    (call("ReduceSum", IMAGE, constant([2])), "needs 'axes' to be [2, 3]"),
    (call("ReduceSum", IMAGE, opset=11, axes=[2]), "needs 'axes' to be [2, 3]"),
    (call("ReduceSum", IMAGE, tensor(2, dtype="i8")), "needs 'axes' to be [2, 3], in a small constant"),
    (call("ReduceSum", IMAGE), "is not supported without 'axes'"),
    (call("ReduceMax", X, constant([1])), None),
    (call("ReduceMax", UNRANKED, opset=13, axes=[-1]), None),
    (call("ReduceMax", X, tensor(1, dtype="i8")), "needs a constant 'axes'"),
    (call("ReduceMax", X, opset=13, axes=[0]), "is supported only on the last axis"),
    (call("ReduceMax", X), "is supported only on the last axis"),
    (call("LeakyRelu", X, alpha=0.1), None),
    (call("LeakyRelu", X), "needs 'alpha' to be 0.1"),
    (call("LeakyRelu", X, opset=15, alpha=0.1), "is not supported in opset 15"),
    (call("MaxPool", IMAGE), None),
    (call("MaxPool", IMAGE, outputs=2), "is not supported with 'Indices'"),
    (call("MaxPool", tensor(None, 2, 8, 8)), "needs axis 0 of 'X' to have a static size of 1"),
    (call("Sum", X, X), None),
    (call("Sum", X, X, X), "needs 2 inputs"),
    (call("Sum", X, tensor(None, 3)), "needs static shapes"),
    (call("BatchNormalization", IMAGE, *STATISTICS, opset=11), None),
    (call("BatchNormalization", IMAGE, *[tensor(2)] * 4, opset=11), "needs a constant 'input_mean'"),
    (call("BatchNormalization", UNRANKED, *STATISTICS), "needs a static shape for 'X'"),
    (call("TopK", X, constant([8])), None),
    (call("TopK", X, opset=9, k=9), "needs 'K' to be at most 8"),
    (call("com.microsoft.QuickGelu", tensor(2, dtype="f2"), opset=1), None),
    (call("com.microsoft.QuickGelu", X, opset=1), "is not supported for float32 in input 0"),
    (call("LogSoftmax", X), "is computed wrongly: it overflows"),
    (call("Softmax", X, axis=1), None),
    (call("Softmax", X, axis=0), "is computed wrongly: it takes the last axis"),
    (call("Softmax", IMAGE, opset=11), "is computed wrongly: it takes the last axis"),
    (call("Softmax", UNRANKED, axis=1), "is computed wrongly: it takes the last axis"),
    (call("ScatterND", X, LONG, X), None),
    (call("ScatterND", X, LONG, X, opset=11), None),
    (call("ScatterND", X, LONG, X, reduction="add"), "is computed wrongly: it disregards the reduction"),
]


@pytest.fixture(scope="module")
def stored():
    return load_target(FORMATS / "format1.toml")


@pytest.mark.parametrize(("given", "objection"), OBJECTIONS, ids=[str(given.operator) for given, _ in OBJECTIONS])
def test_conditions(stored, given, objection):
    assert stored.objection(given) == objection


@pytest.mark.parametrize(
    ("a", "b", "is_taken"),
    [
        (tensor(1, 2, 3), tensor(4, 3, 2), False),
        (tensor(5, None, 2, 3), tensor(1, 3, 2), False),
        (UNRANKED, tensor(4, 3, 2), False),
        (tensor(5, 1, 2, 3), tensor(1, 3, 1), True),
        (tensor(None, 1, 3), tensor(None, 3, 2), True),
        (tensor(1, 3), tensor(4, 3, 2), True),
    ],
)
def test_a_batch_axis_that_is_broadcast(tmp_path, a, b, is_taken):
    target = load(tmp_path, '[[accept]]\noperators = ["MatMul"]\nbroadcasts_batch = false')
    assert (target.objection(call("MatMul", a, b)) is None) == is_taken


def test_header(stored):
    assert (stored.name, stored.source, stored.checked) == ("stored", "nowhere", "run")
    assert (stored.opsets, stored.static_shapes, stored.local_functions) == (range(11, 21), True, True)


def test_what_is_listed_and_what_is_always_taken(stored):
    names = ["Foo", "Add", "Softmax", "LogSoftmax", "Exp"]
    assert [stored.lists(operator(name)) for name in names] == [True, True, True, False, False]
    assert [stored.may_object(operator(name)) for name in names] == [False, True, True, True, True]


def test_cost_is_that_of_the_cheapest_entry_that_surely_fits(stored):
    pairs = [(X, X), (X, tensor(3)), (tensor(None), tensor(None))]
    assert [stored.cost(call("Add", *pair)) for pair in pairs] == [0.25, 1, 1]


def test_three_lines_extend_a_shipped_target(tmp_path):
    target = load(tmp_path, 'extends = "tensorrt"\nwithout = ["Gelu"]\noperators = ["Det"]', "board.toml")
    assert (target.name, target.checked, target.opsets) == ("board", "read", range(9, 25))
    assert [target.lists(operator(name, 20)) for name in ("Gelu", "Det", "Erf")] == [False, True, True]
    assert load_target("tensorrt").lists(operator("Gelu", 20))


def test_only_without_clears_an_inherited_fault(tmp_path):
    text = 'extends = "onnx-mlir"\noperators = ["LogSoftmax"]\n'
    assert "computed wrongly" in load(tmp_path, text).objection(call("LogSoftmax", X))
    assert load(tmp_path, text + 'without = ["LogSoftmax"]').objection(call("LogSoftmax", X)) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    path = tmp_path / "BOARD.TOML"
    path.write_bytes('# é\r\noperators = ["Add"]\r\n'.encode(encoding))
    assert load_target(str(path)).lists(operator("Add"))
    path.write_bytes('# é\r\noperators = ["Ad"]\r\n'.encode(encoding))
    with pytest.raises(ModelError, match=r"BOARD.TOML:2:14: "):
        load_target(path)


CONV = '[[accept]]\noperators = ["Add"]\n[[accept]] # "[\noperators = ["Conv"]\n'
MISTAKES = [
    ("", "1:1", "takes no operator"),
    ("operators = [Add]", "1:14", "strings need quotes"),
    ('operators = ["Add"\n"Mul"]', "2:1", "a comma or a closing bracket is missing"),
    ('operators = ["Add",\n', "1:20", "this is not TOML"),
    ("format = 2\nnovelty = 1", "1:10", "format 2, but this onnx-prism reads format 1; upgrade"),
    ('format = "1"', "1:10", "must be a whole number"),
    ('\noperator = ["Add"]', "2:1", "did you mean 'operators'?"),
    ('operators = "Add"', "1:13", "must be a list"),
    ('operators = [\n  "Add", # "Gleu"\n  "Gleu",\n]', "3:3", "did you mean 'Gelu'?"),
    ('operators = ["MyPlugin"]', "1:14", "write 'ai.onnx.MyPlugin'"),
    ('operators = ["Scaler"]', "1:14", "did you mean 'ai.onnx.ml.Scaler'?"),
    ('operators = ["com.microsoft::Gelu"]', "1:14", "did you mean 'com.microsoft.Gelu'?"),
    ("operators = [1]", "1:13", "each item of 'operators' must be a string"),
    ('extends = "tensorRT10"', "1:11", "did you mean 'tensorrt'?"),
    ('extends = "gone.toml"', "1:11", "there is no target file"),
    ('extends = "t.toml"', "1:11", "extend each other: t.toml -> t.toml"),
    ('without = ["Add"]', "1:1", "add extends"),
    ('extends = "coreml"\nwithout = ["com.microsoft.QuikGelu"]', "2:12", "did you mean 'com.microsoft.QuickGelu'?"),
    ('extends = "qnn"\nopsets = [9, 24]', "2:10", '"9..24"'),
    ('extends = "qnn"\nopsets = "24..9"', "2:10", "smaller number first"),
    ('extends = "qnn"\nopsets = "99.."', "2:10", "must include one from 1 to"),
    ('extends = "qnn"\nchecked = "yes"', "2:11", '"run" or "read"'),
    ('extends = "qnn"\nstatic_shapes = 1', "2:17", "true or false"),
    ('[accept]\noperators = ["Add"]', "1:2", "[[accept]], in double brackets"),
    ('accept = ["Add"]', "1:11", "must be a table"),
    ("[[accept]]\nranks = 4", "1:3", "names no operator"),
    ('extends = "qnn"\n[[wrong]]\noperators = ["Add"]', "2:3", "needs a reason"),
    (CONV + 'without = ["Add"]', "5:1", "move it above the first table"),
    (CONV + "rank = 4", "5:1", "did you mean 'ranks'?"),
    (CONV + "ranks = [4, 4.5]", "5:9", "counts or ranges"),
    (CONV + "ranks = []", "5:9", "is empty"),
    (CONV + 'types = ["float32", "flaot16"]', "5:21", "did you mean 'float16'?"),
    (CONV + 'types = { Q = ["float32"] }', "5:11", "Conv has no input or output 'Q'; it has B, W, X, Y"),
    (CONV + 'constant = ["w"]', "5:13", "did you mean 'W'?"),
    (CONV + 'constant = ["input3"]', "5:13", "Conv has no input or attribute 'input3'"),
    (CONV + "attributes.dilation = 1", "5:12", "did you mean 'dilations'?"),
    (CONV + '[accept.attributes]\n"group" = "one"', "6:11", "takes numbers or ranges"),
    (CONV + "attributes = { auto_pad = 1 }", "5:27", "must be a string"),
    (CONV + "attributes = { group = [[1]] }", "5:24", "list plain values"),
    (CONV + "sizes = { X = { batch = 1 } }", "5:17", "is not an axis"),
    (CONV + "last_axis = true", "5:1", "Conv has no 'axis' or 'axes'"),
    (CONV + "cost = 0", "5:8", "positive number"),
    ('accept = [{ operators = ["a.B"], constant = ["W"] }]', "1:46", "name by position"),
]


@pytest.mark.parametrize(("text", "place", "words"), MISTAKES, ids=[words for _, _, words in MISTAKES])
def test_a_mistake_gets_its_place_and_a_remedy(tmp_path, text, place, words):
    with pytest.raises(ModelError) as caught:
        load(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path / 't.toml'}:{place}: error: ")
    assert words in str(caught.value)


def test_a_mistake_in_the_base_is_placed_there(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "base.toml").write_text('\nextends = "../t.toml"')
    with pytest.raises(ModelError, match=r"base.toml:2:11: .* t.toml -> base.toml -> t.toml"):
        load(tmp_path, 'extends = "sub/base.toml"')


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("onnxmlir", "unknown target 'onnxmlir'; did you mean 'onnx-mlir'?"),
        ("bord.toml", "there is no target file 'bord.toml'; did you mean 'board.toml'?"),
        ("", "unknown target ''"),
        (".", "unknown target '.'"),
    ],
)
def test_an_unknown_target_lists_the_shipped_ones(tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "board.toml").touch()
    with pytest.raises(UsageError) as caught:
        load_target(name)
    assert words in str(caught.value)
    assert ", ".join(shipped_names()) in str(caught.value)


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_target_says_where_it_comes_from(name):
    target = load_target(name)
    assert target.name == name
    assert target.description
    assert target.source


def test_the_docs_page(tmp_path):
    page = (ROOT / "docs" / "targets.md").read_text()
    extension, own = (load(tmp_path, text) for text in re.findall(r"```toml\n(.*?)```", page, re.DOTALL))
    assert extension.lists(operator("Conv")) and not extension.lists(operator("Einsum"))
    assert "always takes the last axis" in own.objection(call("Softmax", X, axis=0))
    rows = re.findall(r"^\| (run|read) \| ([^|]*)", page, re.MULTILINE)
    shipped = {name: checked for checked, names in rows for name in re.findall(r"`([\w-]+)`", names)}
    assert shipped == {name: load_target(name).checked for name in shipped_names()}
    assert not [key for key in CONDITION_KEYS if f"`{key} = " not in page]
