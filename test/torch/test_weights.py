"""Names, ties, frozen weights and embeddings."""

import json

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import onnx_prism
from onnx_prism.torch import export
from training_step import Formula, check_training, parameter, run


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize("opset", [10, 13, 18])
def test_weights_are_neither_folded_nor_merged(opset):
    """The two normalisations hold equal values, a Linear of rank 3 transposes, and BatchNorm could fold into Conv."""
    layers = nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.LayerNorm(5), nn.Linear(5, 5), nn.LayerNorm(5)
    module = Formula(
        lambda self, x: self.net(x) * self.gain.t().exp(), net=nn.Sequential(*layers), gain=parameter(5, 4)
    )
    model = check_training(module.eval(), {"x": torch.randn(2, 3, 5)}, {"x": torch.randn(1, 3, 5)}, opset=opset)
    wanted = {name: x.numpy() for name, x in module.state_dict().items() if "num_batches" not in name}
    np.testing.assert_equal(initializers(model), wanted)


def test_a_tied_weight_and_a_shared_layer_are_one_initializer_each():
    layer = nn.Linear(3, 3, bias=False)
    module = nn.Sequential(nn.Embedding(7, 3), layer, nn.Tanh(), layer, nn.Linear(3, 7, bias=False))
    module[4].weight = module[0].weight
    before = dict(module.named_parameters(remove_duplicate=False))
    model = check_training(module, {"input": torch.tensor([[1, 2, 2]])})
    assert list(initializers(model)) == ["0.weight", "1.weight"]
    assert all(x is before[name] and x.grad is None for name, x in module.named_parameters(remove_duplicate=False))


def test_buffers_and_frozen_parameters_are_not_trained():
    module = Formula(
        lambda self, x: self.layer(x * self.scale * self.plain), layer=nn.Linear(3, 2), scale=torch.rand(3)
    )
    module.plain = torch.rand(3)
    module.layer.bias.requires_grad_(False)
    model = check_training(module, {"x": torch.randn(2, 3)})
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props} == {
        "onnx_prism.frozen": ["layer.bias", "scale"]
    }


def test_a_parameter_keeps_a_name_that_another_value_wants():
    module = Formula(
        lambda self, x: x * self.x * self.mul + self.output, x=parameter(2), mul=parameter(2), output=parameter(2)
    )
    x = torch.randn(2)
    model = export(module, x)
    assert list(initializers(model)) == ["x", "mul", "output"]
    np.testing.assert_allclose(run(model, {"x_": x})["output_"], module(x).detach(), rtol=1e-6)


@pytest.mark.parametrize("opset", [10, 11, 18])
@pytest.mark.parametrize(
    "options", [{"padding_idx": 0}, {"padding_idx": -2, "scale_grad_by_freq": True}, {"sparse": True}], ids=str
)
def test_embeddings(options, opset):
    module = nn.Embedding(4, 2, **options)
    nn.init.normal_(module.weight)  # the padding row is looked up like any other
    check_training(module, {"input": torch.tensor([0, 2, 2, 1, 1, 1])}, {"input": torch.tensor([3, 0])}, opset=opset)


def test_one_table_with_two_padding_rows():
    def look_up(self, x):
        return nn.functional.embedding(x, self.table, 0) + 2 * nn.functional.embedding(x, self.table, 1)

    check_training(Formula(look_up, table=parameter(3, 2)), {"x": torch.tensor([0, 1, 2])})


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Embedding(4, 2, max_norm=0.1), "forward changes the parameter 'weight'"),
        (Formula(lambda self, x: self.weight.data.clamp_(0, 0.1)[x], weight=parameter(4)), "changes the parameter"),
        (nn.EmbeddingBag(4, 2, scale_grad_by_freq=True), "not for EmbeddingBag"),
    ],
)
def test_what_is_refused_stays_unchanged(module, message):
    before = module.weight.clone()
    with pytest.raises(onnx_prism.Error, match=message):
        export(module, torch.tensor([[0, 2, 2]]))
    assert torch.equal(module.weight, before)


def test_a_scalar_parameter_is_trained():
    module = Formula(
        lambda self, x: x * self.w / self.temperature, w=parameter(3), temperature=nn.Parameter(torch.tensor(2.0))
    )
    check_training(module, {"x": torch.randn(2, 3)})
