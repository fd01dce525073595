"""Tiny Hugging Face models with random weights, exported as they are."""

import numpy as np
import pytest
import torch
import transformers as hf

import onnx_prism
from training_step import check_training, run

TEXT = {"vocab_size": 37, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 32}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, **SIZES)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, **SIZES, intermediate_size=24)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **SIZES, intermediate_size=24, num_key_value_heads=2)),
}


def text(batch, length):
    ids = torch.randint(3, 37, (batch, length))
    ids[0, -2:] = ids[-1, 1] = 0
    mask = torch.ones_like(ids)
    mask[0, -2:] = mask[-1, :2] = 0  # padding on the left gives a causal model rows that see nothing
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(ids == 0, -100)}


@pytest.mark.parametrize("opset", [18, 13, 11, 10])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_at_three_sizes(name, opset):
    module, example = MODELS[name]().eval(), text(2, 7)
    axes = {name: {0: "batch", 1: "length"} for name in example}
    model = check_training(module, example, text(3, 5), text(1, 9), dynamic_shapes=axes, opset=opset)
    assert [output.name for output in model.graph.output] == ["loss", "logits"]
    assert [dim.dim_param or dim.dim_value for dim in model.graph.output[1].type.tensor_type.shape.dim] == [
        "batch",
        "length",
        37,
    ]
    assert dict(module.named_parameters()).keys() <= {tensor.name for tensor in model.graph.initializer}


def test_with_dropout():
    example = text(2, 7)
    step = onnx_prism.grad(onnx_prism.torch.export(MODELS["gpt2"]().train(), kwargs=example))
    assert sum(node.op_type == "RandomUniformLike" for node in step.graph.node) == 4
    assert all(np.isfinite(result).all() for result in run(step, example).values())
