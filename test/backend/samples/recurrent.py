"""onnxruntime gives the expected results: onnx's evaluator ignores most attributes, and the lengths."""

from dataclasses import replace

import numpy as np

from samples import Sample, normal, same_as, sampler

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
UNUSUAL = {
    "RNN": [{"activations": ["LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.7], "activation_beta": [0.0, 0.0]}],
    "GRU": [
        {"linear_before_reset": 1},
        {"activations": ["HardSigmoid", "Softsign", "Sigmoid", "Elu"], "activation_alpha": [0.3, 0.7]},
    ],
    "LSTM": [
        {"input_forget": 1},
        {
            "activations": ["sigmoid", "ScaledTanh", "Affine", "HardSigmoid", "ThresholdedRelu", "Softplus"],
            "activation_alpha": [0.9, 0.5, 0.3, 0.1],
            "activation_beta": [0.6, 0.2, 0.4],
        },
    ],
}


def recurrent(kind, random, lengths=None, **attributes):
    """Four steps of three samples, with every optional input."""
    count, rows, states = 1 + (attributes.get("direction") == "bidirectional"), 5 * GATES[kind], 1 + (kind == "LSTM")
    weights = [normal(random, count, rows, 2), normal(random, count, rows, 5) / 2, normal(random, count, 2 * rows)]
    initial = [normal(random, count, 3, 5) for _ in range(states)]
    inputs = [normal(random, 4, 3, 2), *weights, lengths, *initial, *[normal(random, count, 15)] * (kind == "LSTM")]
    return same_as(Sample(kind, inputs, {"hidden_size": 5} | attributes, outputs=1 + states, atol=1e-5))


@sampler(*GATES)
def every_attribute(kind, random):
    lengths = np.array([4, 0, 2], "i4")
    both = recurrent(kind, random, lengths, direction="bidirectional")
    yield both
    yield same_as(replace(both, inputs=both.inputs[:3], outputs=(False, True), opset=7))
    yield recurrent(kind, random, direction="reverse", clip=0.8)
    for attributes in UNUSUAL[kind]:
        yield recurrent(kind, random, direction="bidirectional", **attributes)
    (y, *states), batched = both.expected, (0, 5, 6)
    yield replace(
        both,
        inputs=[x.swapaxes(0, 1) if index in batched else x for index, x in enumerate(both.inputs)],
        attributes=both.attributes | {"layout": 1},
        expected=[y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)],
    )
