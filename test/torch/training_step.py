"""One training step in PyTorch and on stock onnxruntime, side by side."""

import copy

import numpy as np
import onnx
import onnxruntime
import torch

import onnx_prism
import onnx_prism.torch


class Formula(torch.nn.Module):
    """A module from a function of itself, `x` and `t`, and its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x, t=None):
        return self.function(self, x) if t is None else self.function(self, x, t)


def parameter(*shape):
    return torch.nn.Parameter(torch.randn(*shape))


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    arrays = session.run(None, {name: np.asarray(x) for name, x in inputs.items()})
    return dict(zip([output.name for output in model.graph.output], arrays, strict=True))


def assert_close(actual, expected, name="", *, scale=None):
    expected = expected.detach().to_dense().numpy()
    scale = np.nanmax(abs(expected), initial=0) if scale is None else scale
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-6 * scale, err_msg=name, strict=True)


def check_training(module, example, *others, dynamic_shapes=None, **options):
    """The first output and all gradients and buffers are PyTorch's, for each set of inputs, from one graph."""
    if dynamic_shapes is None:
        dynamic_shapes = {name: {0: "batch"} for name in example} if others else {}
    model = onnx_prism.torch.export(module, kwargs=example, dynamic_shapes=dynamic_shapes, **options)
    onnx.checker.check_model(model, full_check=True)
    assert {tensor.name for tensor in model.graph.initializer} <= {
        *dict(module.named_parameters()),
        *dict(module.named_buffers()),
    }
    step, first = onnx_prism.grad(model), model.graph.output[0].name
    for inputs in (example, *others):
        twin = copy.deepcopy(module)
        result = twin(**inputs)
        loss = result[first] if isinstance(result, dict) else result
        assert_close(run(model, inputs)[first], loss)
        seed = torch.rand_like(loss) if loss.dim() else torch.ones_like(loss)
        loss.backward(seed)
        found = run(step, inputs | {info.name: seed for info in step.graph.input if info.name not in inputs})
        wanted = {f"{name}_grad": x.grad for name, x in twin.named_parameters() if x.grad is not None}
        assert {name for name in found if name.endswith("_grad")} == wanted.keys()
        largest = max(float(gradient.to_dense().abs().max()) for gradient in wanted.values())
        for name, gradient in wanted.items():
            assert_close(found[name], gradient, name, scale=largest)
        for (name, old), new in zip(module.named_buffers(), twin.buffers(), strict=True):
            assert_close(found.get(f"{name}.updated", old.numpy()), new, name)
    return model
