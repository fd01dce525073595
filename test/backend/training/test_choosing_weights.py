"""What is one parameter, and which layer it belongs to, in models from exporters that rename, split and merge them."""

import inspect

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_prism
from support import MODELS, assert_close, compiled, parse, run_named
from support.exports import assert_same_gradient, recorded, recorded_feeds


def trained(model, **options):
    names = [info.name for info in onnx_prism.grad(model, **options).graph.output]
    return {name.removesuffix("_grad") for name in names if name.endswith("_grad")}


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize("name", ["gpt2_dynamo", "bert_legacy"])
def test_an_embedding_and_its_head_stay_tied(name):
    path, arrays = MODELS / f"{name}.onnx", recorded(name)
    table, head = (key.removeprefix("tied_grad:") for key in arrays if key.startswith("tied_grad:"))
    trainer = onnx_prism.Trainer(path, onnx_prism.grad(path, optimizer="sgd"), learning_rate=1)
    assert list(trainer.step(recorded_feeds(name))) == ["loss"]
    old, new = weights_of(onnx.load(path)), weights_of(trainer.trained_model())
    assert_same_gradient(old[table] - new[table], arrays[f"tied_grad:{table}"])
    np.testing.assert_array_equal(new[head], new[table].T)
    assert not {table, head} & trained(path, frozen=head)
    assert trained(path, wrt=head) == {table}
    assert {table, head} <= trained(path, weights_as_stored=True)


def language_model(head, inputs=""):
    return parse(f"""g (int64[n] ids {inputs}) => (float[n, 3] y)
    <float[3, 2] table = {{1, 2, 3, 4, 5, 6}}, float[2, 3] head = {{{head}}}> {{
        rows = Gather(table, ids)  y = MatMul(rows, head)
    }}""")


@pytest.mark.parametrize("inputs", ["", ", float[3, 2] table, float[2, 3] head"])
@pytest.mark.parametrize("engine", [lambda step: step, pytest.param(compiled, marks=pytest.mark.slow)])
def test_a_tie_holds_in_each_step(engine, inputs):
    model, batch = language_model("1, 3, 5, 2, 4, 6", inputs), {"ids": np.array([0]), "labels": np.array([1])}
    trainer = onnx_prism.Trainer(model, engine(onnx_prism.grad(model, loss="cross-entropy", optimizer="sgd")))
    trainer.step(batch)
    expected = run_named(trainer.trained_model(), ids=batch["ids"])["y"]
    assert_close(expected, trainer.state["table"][:1] @ trainer.state["table"].T, rtol=1e-6)
    assert_close(trainer.step(batch)["y"], expected, rtol=1e-6)


def test_a_state_with_two_weights_goes_on_as_stored(tmp_path):
    model, options = language_model("1, 3, 5, 2, 4, 6"), {"loss": "cross-entropy", "optimizer": "sgd"}
    apart = onnx_prism.Trainer(model, onnx_prism.grad(model, weights_as_stored=True, **options))
    apart.step({"ids": np.array([0]), "labels": np.array([1])})
    assert weights_of(apart.trained_model())["head"].tolist() == apart.state["head"].tolist()
    apart.save(tmp_path / "state.npz")
    with pytest.raises(onnx_prism.Error, match="--weights-as-stored"):
        onnx_prism.Trainer(model, onnx_prism.grad(model, **options)).restore(tmp_path / "state.npz")


def test_weights_that_are_only_equal_stay_apart():
    assert trained(language_model("1, 3, 5, 2, 4, 7")) == {"table", "head"}
    clones = """g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] a = {1, 2, 3, 4}, float[2, 2] b = {1, 2, 3, 4}> {
        h = MatMul(x, a)  y = MatMul(h, b)
    }"""
    assert trained(parse(clones)) == {"a", "b"}


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_weights_that_an_exporter_merged_are_taken_apart(exporter):
    second = '["Identity_1"] "two.bias" = Identity("one.bias")  y = Sub(h, "two.bias")'
    second = second if exporter == "legacy" else 'y = Sub(h, "one.bias")'
    model = parse(
        f'g (float[2] x) => (float[2] y) <float[2] "one.bias" = {{0, 0}}> {{ h = Add(x, "one.bias") {second} }}'
    )
    for node, layer in zip(model.graph.node, ["one", "two"] * (exporter == "dynamo"), strict=False):
        call = f"%{layer} : call_function[target=add](args = (%x, %p_{layer}_bias), kwargs = {{}})"
        scopes = str(["", layer, "add"])
        helper.set_metadata_props(node, {"pkg.torch.onnx.fx_node": call, "pkg.torch.onnx.name_scopes": scopes})
    for frozen, expected in (None, [1, -1]), ("two.*", [1, 0]):
        trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, frozen=frozen, optimizer="sgd"), learning_rate=1)
        trainer.step({"x": np.zeros(2, "f4"), "y_grad": -np.ones(2, "f4")})
        weights = weights_of(trainer.trained_model())
        assert [weights["one.bias"][0], weights["two.bias"][0]] == expected


@pytest.mark.parametrize("name", ["bert_legacy", "bert_dynamo"])
def test_a_glob_matches_the_layer_that_uses_a_weight(name):
    path = MODELS / f"{name}.onnx"
    encoder = trained(path, wrt="model.bert.encoder.*")
    assert len(encoder) == 16  # six products and two normalisations, each with a bias
    assert trained(path, frozen="model.bert.encoder.*") == trained(path) - encoder
    assert len(trained(path, wrt="*.attention.self.query.weight")) == 1
    assert len(trained(path, wrt="model.bert.encoder.layer.0.attention.self.query")) == 2
    assert all(weight.endswith("bias") for weight in trained(path, wrt="*.bias"))


def test_a_weight_of_no_known_layer_must_be_named():
    text = """g (float[n, 2] x) => (float[n, 2] y)
    <float[2] "body.scale" = {1, 2}, float[2, 2] val_1 = {1, 2, 3, 4}, float[2] "head.shift" = {1, 2}> {
        h = Mul(x, "body.scale")  k = MatMul(h, val_1)  y = Add(k, "head.shift")
    }"""
    for options in {"frozen": "body.*"}, {"wrt": "head.*"}:
        with pytest.raises(onnx_prism.Error, match=r"which layer uses 'val_1'.* 'val_\*' stands for all"):
            trained(parse(text), **options)
    assert trained(parse(text), frozen=["body.*", "val_*"]) == {"head.shift"}
    assert trained(parse(text), wrt="head.*", frozen="val_*") == {"head.shift"}
    assert trained(parse(text), wrt=["head.*", "val_*"]) == {"head.shift", "val_1"}


def test_each_option_of_the_command_takes_effect(prism):
    onnx.save(model := language_model("1, 3, 5, 2, 4, 6"), "m.onnx")
    options = {
        "--of y": {"of": "y"},
        "--weights-as-stored": {"weights_as_stored": True},
        "--wrt table,head,rows": {"wrt": ["table", "head", "rows"]},
        "--frozen head": {"frozen": "head"},
        "--padding-idx table=1": {"padding_idx": {"table": 1}},
        "--mask-padding table": {"mask_padding": "table"},
        "--scale-grad-by-freq table": {"scale_grad_by_freq": "table"},
        "--input-shape ids=4": {"input_shapes": {"ids": [4]}},
        "--loss nll": {"loss": "nll"},
        "--loss-option reduction=sum": {"loss_options": {"reduction": "sum"}},
        "--wrt table --frozen rows --optimizer sgd": {"frozen": ["head", "rows"], "optimizer": "sgd"},
        "--optimizer-option momentum=0.5": {"optimizer_options": {"momentum": 0.5}},
        "--optimizer-group table:lr_scale=2": {"optimizer_groups": {"table": {"lr_scale": 2}}},
        "--lora head": {"lora": "head"},
        "--lora-option rank=1": {"lora_options": {"rank": 1}},
    }
    words, keywords = [], {}
    for flags, same in options.items():
        words, keywords = [*words, *flags.split()], keywords | same
        assert prism("grad", "m.onnx", "-o", "g.onnx", *words).status == 0
        assert onnx.load("g.onnx") == onnx_prism.grad(model, **keywords)
    assert {"model", "output", "head", "initial_state", *keywords} == set(inspect.signature(onnx_prism.grad).parameters)
