"""The losses of sequences, loops and fake quantisation, against PyTorch's own gradients."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnx_prism
from support import assert_close, compiled, parse, run_named

RANDOM = np.random.default_rng(0)
SCORES = parse("g (float[n, t, 5] x) => (float[n, t, 5] y) { y = Identity(x) }")


def check(results, loss, **leaves):
    assert_close(results["loss"], loss.detach(), rtol=1e-5, atol=1e-6)
    for (name, _), expected in zip(leaves.items(), torch.autograd.grad(loss, [*leaves.values()]), strict=True):
        assert_close(results[f"{name}_grad"], expected, rtol=1e-4, atol=2e-6)


def scores(*shape):
    array = RANDOM.standard_normal(shape, "f4")
    return array, torch.tensor(array, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc(reduction, is_compiled):
    options = {"batch_first": True, "blank": 1, "input_lengths": True, "zero_infinity": True, "reduction": reduction}
    step = onnx_prism.grad(SCORES, wrt="x", loss="ctc", loss_options=options)
    for rows, lengths in ([[2, 2, 3], [4, -100, -100], [-1, -1, -1], [0, 0, 0]], [9, 4, 2, 4]), ([[3]], [1]):
        (array, x), labels = scores(len(rows), max(lengths), 5), torch.tensor(rows)
        given = labels.clamp(0), torch.tensor(lengths), (labels >= 0).sum(1)
        loss = functional.ctc_loss(x.log_softmax(2).transpose(0, 1), *given, 1, reduction, zero_infinity=True)
        feeds = {"x": array, "labels": labels.numpy(), "input_lengths": np.array(lengths)}
        module = is_compiled and compiled(step)
        check(
            dict(zip(module.output_names, module.run(feeds), strict=True)) if module else run_named(step, **feeds),
            loss,
            x=x,
        )


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("options", [{"reduction": "batchmean"}, {"log_target": True}, {"reduction": "sum"}])
def test_kl_divergence(options):
    step = onnx_prism.grad(SCORES, wrt="x", loss="kl-div", loss_options=options)
    for shape in (2, 3, 5), (1, 1, 5):
        (array, x), target = scores(*shape), RANDOM.random(shape, "f4") * (np.arange(5) > 0).astype("f4")
        check(
            run_named(step, x=array, labels=target), functional.kl_div(x, torch.tensor(target).double(), **options), x=x
        )


def test_shifted_labels():
    step = onnx_prism.grad(SCORES, wrt="x", loss="cross-entropy", loss_options={"shift": True})
    for shape in (2, 4), (1, 2):
        (array, x), labels = scores(*shape, 5), RANDOM.integers(5, size=shape)
        loss = functional.cross_entropy(x[:, :-1].transpose(1, 2), torch.tensor(labels[:, 1:]))
        check(run_named(step, x=array, labels=labels), loss, x=x)


def test_fake_quantisation_by_channel():
    model = parse("""g (float[3, n] x, float[3] s) => (float loss) <int8[3] z = {0, 100, -120}> {
        q = QuantizeLinear<axis=0>(x, s, z)  r = DequantizeLinear<axis=0>(q, s, z)
        loss = ReduceSumSquare<keepdims=0>(r) }""")
    step = onnx_prism.grad(model, wrt=["x", "s"])
    for length in 1, 40:
        x, scale = torch.randn(3, length, requires_grad=True), torch.tensor([0.01, 0.02, 0.03], requires_grad=True)
        rounded = torch._fake_quantize_learnable_per_channel_affine(
            x, scale, torch.tensor([0.0, 100, -120]), 0, -128, 127
        )
        results = run_named(step, x=x.detach().numpy(), s=scale.detach().numpy())
        dx, by_scale = torch.autograd.grad(rounded.square().sum(), [x, scale])
        assert_close(results["x_grad"], dx, rtol=1e-5)
        assert_close(results["s_grad"], by_scale, rtol=1e-4, atol=1e-3)


class Bags(torch.nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(9, 4, mode=mode)

    def forward(self, ids, offsets):
        return self.bag(ids, offsets).sin().sum()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["ours", "dynamo", "legacy"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_with_offsets(mode, exporter, tmp_path):
    batches = [
        (torch.tensor([1, 2, 2, 5, 8, 1]), torch.tensor([0, 1, 4])),
        (torch.tensor([3, 4, 0]), torch.tensor([0, 2])),
    ]
    module, sizes = Bags(mode).eval(), {"ids": {0: "count"}, "offsets": {0: "bags"}}
    if exporter == "ours":
        model = onnx_prism.torch.export(module, batches[0], dynamic_shapes=sizes, output_names=["loss"])
    else:
        options = {"dynamic_shapes": sizes} if exporter == "dynamo" else {"dynamic_axes": sizes, "dynamo": False}
        torch.onnx.export(
            module, batches[0], tmp_path / "m.onnx", input_names=[*sizes], output_names=["loss"], **options
        )
        model = onnx.load(tmp_path / "m.onnx")
    step = onnx_prism.grad(model)
    for ids, offsets in batches:
        results = run_named(step, ids=ids.numpy(), offsets=offsets.numpy())
        check(results, module(ids, offsets), **{"bag.weight": module.bag.weight})
