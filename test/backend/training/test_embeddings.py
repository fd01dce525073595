"""padding_idx, masking and scale_grad_by_freq."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_prism
from support import (
    declare,
    model_of,
    operators_in,
    run_named,
)

IDS = np.array([0, 2, 2])


def embedding(opset=18, look_up=None, **constants):
    nodes = [look_up or helper.make_node("Gather", ["table", "ids"], ["rows"])]
    nodes.append(helper.make_node("ReduceSum", ["rows"], ["total"], keepdims=0))
    inputs, outputs = [declare("ids", "i8", ["n"])], [declare("total", "f4", []), declare("rows", "f4", ["n", 2])]
    return model_of(nodes, inputs, outputs, opset, {"table": np.ones((4, 2), "f4"), **constants})


def gradient_rows(model, ids=IDS):
    onnx.checker.check_model(model, full_check=True)
    return run_named(model, ids=ids)["table_grad"][:, 0].tolist()


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
@pytest.mark.parametrize(
    ("options", "rows", "total"),
    [
        ({}, [1, 0, 2, 0], 6),
        ({"padding_idx": {"table": 0}}, [0, 0, 2, 0], 6),
        ({"padding_idx": {"table": -2}}, [1, 0, 0, 0], 6),
        ({"padding_idx": {"table": 0}, "mask_padding": "table"}, [0, 0, 2, 0], 4),
        ({"scale_grad_by_freq": "table"}, [1, 0, 1, 0], 6),
        ({"scale_grad_by_freq": "table", "padding_idx": {"table": -4}}, [0, 0, 1, 0], 6),
    ],
)
def test_options(options, rows, total, opset):
    model = onnx_prism.grad(embedding(opset), **options)
    assert model.opset_import[0].version == opset
    assert gradient_rows(model) == rows
    results = run_named(model, ids=IDS)
    assert results["total"] == results["rows"].sum() == total
    assert ("ScatterElements" in operators_in(model)) == (opset >= 16)


def test_an_id_may_name_the_padding_row_from_the_end():
    assert gradient_rows(onnx_prism.grad(embedding(), padding_idx={"table": 0}), np.array([-4, -1, 3])) == [0, 0, 0, 2]


def test_many_repeats_all_count():
    ids = np.random.default_rng(0).integers(0, 4, 200_000)
    assert gradient_rows(onnx_prism.grad(embedding()), ids) == np.bincount(ids).tolist()


@pytest.mark.parametrize("options", [{"opset": 13}, {"target": "onnx-mlir"}, {"ops": ["ScatterElements", "ScatterND"]}])
def test_scatter_free_route(options):
    model = onnx_prism.decompose(onnx_prism.grad(embedding(), padding_idx={"table": 0}), **options)
    assert not any(attribute.s == b"add" for node in model.graph.node for attribute in node.attribute)
    assert gradient_rows(model) == [0, 0, 2, 0]


@pytest.mark.parametrize("is_decomposed_first", [False, True])
@pytest.mark.parametrize(("row", "scaled", "rows"), [(0, False, [0, 0, 2, 0]), (-1, True, [1, 0, 1, 1])])
def test_aten_node_is_read(row, scaled, rows, is_decomposed_first):
    inputs = ["table", "ids", "row", "scaled", "sparse"]
    node = helper.make_node("ATen", inputs, ["rows"], domain="org.pytorch.aten", operator="embedding")
    model = embedding(18, node, row=row, scaled=scaled, sparse=False)
    model.opset_import.append(helper.make_opsetid("org.pytorch.aten", 1))
    model = onnx_prism.grad(onnx_prism.decompose(model) if is_decomposed_first else model)
    assert gradient_rows(model, np.array([0, 2, 2, *[3] * scaled])) == rows


def test_a_tied_use_still_trains_the_padding_row():
    model = embedding()
    model.graph.node.append(helper.make_node("ReduceMean", ["table"], ["mean"], keepdims=0))
    model.graph.node.append(helper.make_node("Add", ["total", "mean"], ["both"]))
    step = onnx_prism.grad(model, of="both", padding_idx={"table": 0})
    assert gradient_rows(step) == [1 / 8, 1 / 8, 2 + 1 / 8, 1 / 8]


def test_the_command(prism):
    onnx.save(embedding(), "m.onnx")
    command = ["grad", "m.onnx", "-o", "g.onnx"]
    options = ["--padding-idx", "table=-4", "--mask-padding", "table", "--scale-grad-by-freq", "table"]
    assert prism(*command, *options).status == 0
    assert gradient_rows(onnx.load("g.onnx")) == [0, 0, 1, 0]
    for arguments, message in [
        ("--padding-idx table=4", "not a row of 'table', which has 4 rows"),
        ("--padding-idx tabel=0", "did you mean 'table'"),
        ("--mask-padding table", "give --padding-idx table=ROW"),
    ]:
        status, _, said = prism(*command, *arguments.split())
        assert status == 2 and message in said
