"""A module trains as in PyTorch, whichever exporter wrote it."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_prism
from onnx_prism.torch import export
from training_step import Formula, parameter, run

EXPORTERS = ["legacy", "dynamo", "ours"]


def exported(exporter, module, x):
    if exporter == "ours":
        return export(module, x)
    options = {"input_names": ["x"], "output_names": ["output"], "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            return torch.onnx.export(module, (x,), **options).model_proto
        mode, file = torch.onnx.TrainingMode.PRESERVE, io.BytesIO()
        torch.onnx.export(
            module, (x,), file, dynamo=False, training=mode, do_constant_folding=not module.training, **options
        )
    return onnx.load_from_string(file.getvalue())


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=2e-4, atol=2e-5)


class Fresh(nn.Module):
    """Its norms and its cloned layers are equal, and only its head is tied."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4)
        block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.GroupNorm(1, 3))
        self.encoder = nn.ModuleList([block, copy.deepcopy(block)])
        self.twice = nn.Linear(4, 4, bias=False)
        self.memory = nn.GRU(4, 4, batch_first=True)
        self.norm = nn.LayerNorm(4, elementwise_affine=False)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        hidden = self.encoder[1](self.encoder[0](self.words(x)))
        return self.head(self.norm(self.memory(self.twice(self.twice(hidden)))[0]))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_ties_clones_and_frozen_layers(exporter):
    x, labels = torch.randint(11, (2, 3)), torch.randint(11, (2, 3))
    original = Fresh().eval()
    model = exported(exporter, original, x)
    for frozen in None, "encoder.1", "encoder", "head", "memory":
        module = copy.deepcopy(original)
        if frozen:
            module.get_submodule(frozen).requires_grad_(False)
        options = {"loss": "cross-entropy", "loss_options": {"axis": -1}, "frozen": frozen and f"{frozen}.*"}
        trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, optimizer="sgd", **options), learning_rate=0.05)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := F.cross_entropy(module(x).mT, labels)).backward()
            optimizer.step()
            assert_near(trainer.step({"x": x.numpy(), "labels": labels.numpy()})["loss"], loss)
        assert_near(run(trainer.trained_model(), {"x": x})["output"], module(x))


def without_bias_yet(layer):
    nn.init.zeros_(layer.bias)
    return layer


def autoencoder(self, x):
    return F.linear(self.layer(x).tanh(), self.layer.weight.t())


def with_token(self, x):
    return self.layer(torch.cat([self.token.expand(len(x), -1, -1), x], 1)).cumsum(1)


ROWS, SEQUENCES = torch.randn(6, 4), torch.randn(3, 5, 4)
FOLDED = {
    "transposed tie": (lambda: Formula(autoencoder, layer=nn.Linear(4, 3)), ROWS),
    "transposed tie of sequences": (lambda: Formula(autoencoder, layer=nn.Linear(4, 3)), SEQUENCES),
    "bias of a product": (lambda: without_bias_yet(nn.Linear(4, 4)), ROWS),
    "bias of a convolution": (lambda: without_bias_yet(nn.Conv1d(5, 2, 2)), SEQUENCES),
    "cloned blocks": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
        SEQUENCES,
    ),
    "constant": (lambda: Formula(lambda self, x: self.layer(x + torch.arange(4.0)), layer=nn.Linear(4, 3)), ROWS),
    "class token": (lambda: Formula(with_token, token=parameter(1, 1, 4), layer=nn.Linear(4, 3)), SEQUENCES),
}
RECORDED = {
    "scalar": (
        lambda: Formula(lambda self, x: (x * self.gain).tanh() + 2.0, gain=nn.Parameter(torch.tensor(2.0))),
        ROWS,
    ),
    "buffer": (lambda: Formula(lambda self, x: self.layer(x + self.shift), shift=ROWS[0], layer=nn.Linear(4, 3)), ROWS),
    "padding": (lambda: nn.Embedding(3, 2, padding_idx=1, scale_grad_by_freq=True), torch.tensor([0, 1, 2, 2])),
}
"""The older exporter leaves no trace of these."""


def assert_trains_alike(module, model, x, **options):
    labels, module = torch.randn_like(module(x)), copy.deepcopy(module)
    trainer = onnx_prism.Trainer(
        model, onnx_prism.grad(model, loss="mse", optimizer="sgd", **options), learning_rate=0.1
    )
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(module(x), labels).backward()
        optimizer.step()
        trainer.step({"x": x.numpy(), "labels": labels.numpy()})
    onnx.checker.check_model(trained := trainer.trained_model(), full_check=True)
    assert_near(run(trained, {"x": x})["output"], module(x))
    again = onnx_prism.Trainer(trained, onnx_prism.grad(trained, loss="mse", optimizer="sgd", **options))
    assert again.state.keys() == trainer.state.keys()


@pytest.mark.parametrize(
    ("name", "exporter"), [*((x, "legacy") for x in FOLDED), *((x, "dynamo") for x in FOLDED | RECORDED)]
)
def test_what_the_exporter_folds_or_drops(name, exporter):
    make, x = (FOLDED | RECORDED)[name]
    model = exported(exporter, module := make().eval(), x)
    assert_trains_alike(module, model, x)
    for target in "core", "tensorrt":
        try:
            assert_trains_alike(module, onnx_prism.decompose(model, target=target), x)
        except onnx_prism.Error as error:
            assert "run grad on the original" in str(error)


def test_layers_that_may_be_tied_or_cloned_are_refused():
    module = nn.Sequential(first := nn.Linear(4, 4, bias=False), nn.Tanh(), copy.deepcopy(first)).eval()
    with pytest.raises(onnx_prism.Error, match=r"one parameter or two; .* --weights-as-stored"):
        onnx_prism.grad(model := exported("legacy", module, SEQUENCES))
    module[2].weight = first.weight
    assert_trains_alike(module, model, SEQUENCES, weights_as_stored=True)


LOGITS = torch.tensor([[-200.0, -95, -50, -20, -17, -1, 0, 3, 18, 20, 50, 200]] * 2)
TARGETS = torch.tensor([[0.0], [1.0]]).expand_as(LOGITS).clone()
ZEROS = torch.tensor([[0.0, 0, 0], [0, 1, 4]])
EDGES = {
    "binary_cross_entropy": (lambda x: F.binary_cross_entropy(x.sigmoid(), TARGETS, reduction="none"), LOGITS),
    "with_logits": (lambda x: F.binary_cross_entropy_with_logits(x, TARGETS, reduction="none"), LOGITS),
    "pos_weight": (lambda x: F.binary_cross_entropy_with_logits(x, TARGETS, pos_weight=torch.tensor(3.0)), LOGITS),
    "logsigmoid": (F.logsigmoid, LOGITS),
    "activations": (lambda x: F.softplus(x) + F.mish(x) + F.silu(x) + F.elu(x) + F.gelu(x, approximate="tanh"), LOGITS),
    "logsumexp": (lambda x: x.logsumexp(1) + x.log_softmax(1).sum(1), LOGITS),
    "clamped": (lambda x: x.clamp(min=1e-6).log() + x.clamp(min=1e-6).sqrt(), ZEROS),
    "std": (lambda x: x.std(1), ZEROS),
    "norms": (lambda x: x.norm(dim=1) + x.norm(3, dim=1) + x.norm(1, dim=1), ZEROS),
    "distance": (lambda x: F.pairwise_distance(x, ZEROS, eps=0.0), ZEROS),
    "normalize": (lambda x: F.normalize(x, eps=1e-3), ZEROS),
}


@pytest.mark.parametrize(
    ("name", "exporter"),
    [(n, e) for n in EDGES for e in EXPORTERS if (n, e) != ("binary_cross_entropy", "legacy")],  # which lacks it
)
def test_gradients_are_finite_where_pytorchs_are(name, exporter):
    function, x = EDGES[name]
    step = onnx_prism.grad(exported(exporter, Formula(lambda _, x: function(x)).eval(), x), wrt="x")
    expected = function(x := x.clone().requires_grad_())
    expected.sum().backward()
    feeds = {"x": x.detach().numpy()} | ({"output_grad": np.ones(expected.shape, "f4")} if expected.dim() else {})
    module = onnx_prism.compile(step)
    for results in run(step, feeds), dict(zip(module.output_names, module.run(feeds), strict=True)):
        assert_near(results["x_grad"], x.grad)
        assert np.isfinite(results["output"]).all()


def noisy(self, x):
    hidden = self.norm(self.first(x))
    return self.last(hidden * torch.rand_like(hidden) if self.training else hidden + self.shift)


@pytest.mark.parametrize(("exporter", "opset"), [("legacy", 18), ("ours", 18), ("ours", 11)])
def test_the_trained_model_predicts_as_eval_does(exporter, opset, tmp_path):
    layers = {"first": nn.Linear(3, 4), "norm": nn.BatchNorm1d(4), "last": nn.Sequential(nn.Dropout(), nn.Linear(4, 2))}
    module, x = Formula(noisy, **layers, shift=torch.randn(4)), torch.randn(8, 3)
    module = module if exporter == "ours" else nn.Sequential(*layers.values())
    model = export(module, x, opset=opset) if exporter == "ours" else exported(exporter, module, x)
    assert module.training
    onnx_prism.save(model, path := tmp_path / "model.mlir")
    trainer = onnx_prism.Trainer(path, onnx_prism.grad(model, loss="mse", optimizer="adamw"), learning_rate=0.1)
    for _ in range(3):
        trainer.step({"x": x.numpy(), "labels": np.ones((8, 2), "f4")})
    state = {name: torch.tensor(trainer.state[name]) for name in module.state_dict() if name in trainer.state}
    assert any("running_var" in name for name in state)
    module.load_state_dict(state, strict=False)
    onnx.checker.check_model(trainer.trained_model(), full_check=True)
    results = run(trainer.trained_model(), {"x": x})
    assert list(results) == ["output"]
    assert_near(results["output"], module.eval()(x))


def test_a_module_whose_evaluation_cannot_be_traced_stays_in_training_on_request():
    def forward(self, x):
        return self.layer(x if self.training or x.sum() > 0 else -x)

    model = export(Formula(forward, layer=nn.Linear(4, 2)), ROWS)
    trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, loss="mse", optimizer="sgd"))
    with pytest.raises(onnx_prism.Error, match=r"evaluation mode; call trained_model\(training=True\)"):
        trainer.trained_model()
    assert trainer.trained_model(training=True).graph.node == model.graph.node
