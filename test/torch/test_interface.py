"""Inputs, outputs and mistakes."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import onnx_prism
from onnx_prism.torch import export
from training_step import Formula, assert_close, check_training, run


class Nested(nn.Module):
    def forward(self, pair, power, *rest, flip=False, **more):
        return {"sum": pair[0] + pair[1] ** power, "parts": (-rest[0] if flip else rest[0], None, more["last"])}


def test_names_of_nested_inputs_and_outputs():
    x = torch.ones(2)
    model = export(Nested(), ([x, x], 2, x), {"last": x, "flip": True})
    feeds = {
        name: np.full(2, value, "f4") for name, value in {"pair_0": 1, "pair_1": 3, "rest_0": 5, "last": 7}.items()
    }
    np.testing.assert_equal(run(model, feeds), {"sum": [10, 10], "parts_0": [-5, -5], "parts_2": [7, 7]})


def test_output_names_and_one_value_returned_twice():
    model = export(Formula(lambda _, x: (y := x + 1, y)), torch.ones(1), output_names=["a", "b"])
    np.testing.assert_equal(run(model, {"x": torch.ones(1)}), {"a": [2], "b": [2]})


def test_a_tiny_epsilon_is_kept():
    model = export(Formula(lambda _, x: x / (x * x + 1e-12).sqrt()), torch.ones(1))
    assert run(model, {"x": torch.zeros(1)})["output"] == 0


def test_the_model_holds_no_path():
    assert b"training_step.py" not in export(Formula(lambda _, x: -x), torch.ones(1)).SerializeToString()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_precisions(dtype):
    module, x = nn.Linear(3, 2, dtype=dtype), torch.randn(2, 3, dtype=dtype)
    result = run(export(module, x), {"input": x})["output"]
    np.testing.assert_allclose(result, module(x).detach().numpy(), atol=8 * torch.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": torch.relu}, "takes a torch.nn.Module"),
        ({"args": ()}, "do not fit Linear.forward"),
        ({"args": torch.ones(2, 5)}, "Linear: error: PyTorch cannot trace it"),
        ({"opset": 9}, "must be from 10"),
        ({"output_names": ["a", "b"]}, "for each of: output"),
        ({"dynamic_shapes": ({0: "n"},)}, "must be like"),
        ({"dynamic_shapes": {"inptu": {0: "n"}}}, "did you mean 'input'"),
        ({"dynamic_shapes": {"input": {2: "n"}}}, "has rank 2"),
        ({"dynamic_shapes": {"input": {0: "n", 1: "n"}}}, "'n' is 3 in 'input', but 2 before"),
        ({"dynamic_shapes": {"input": {-1: "n"}}}, "forward fixes it at 3"),
        ({"dynamic_shapes": {"input": {0: "n"}}, "args": torch.ones(1, 3)}, "2 or more"),
        ({"module": Formula(lambda _, x: None)}, "returns no tensor"),
        ({"module": Formula(lambda _, x: x if x.sum() > 0 else -x)}, "PyTorch cannot trace it"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(onnx_prism.Error, match=message):
        export(**{"module": nn.Linear(3, 2), "args": torch.ones(2, 3)} | options)


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(import torch\n.*?)```", page, re.DOTALL)
    exec(example, names := {})
    assert [output.name for output in names["step"].graph.output][:2] == ["loss", "words.weight_grad"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrence_keeps_its_length_dynamic(kind):
    module, shapes = Formula(lambda self, x: self.layer(x)[0], layer=kind(3, 4, 2)), {"x": {0: "length", 1: "batch"}}
    model, x = export(module, torch.randn(5, 2, 3), dynamic_shapes=shapes), torch.randn(3, 4, 3)
    assert_close(run(model, {"x": x})["output"], module(x))
    check_training(module, {"x": x})
