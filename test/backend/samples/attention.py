import numpy as np

from samples import Sample, normal, sampler


@sampler("Attention")
def masks_and_groups(kind, random):
    query, key, value = normal(random, 2, 4, 3, 8), normal(random, 2, 2, 5, 8), normal(random, 2, 2, 5, 6)
    mask = random.random((2, 1, 3, 5)) < 0.6
    mask[0, 0, 1] = False
    for given in mask, np.where(mask, normal(random, 5), -np.inf).astype("f4"):
        yield Sample(kind, [query, key, value, given], {"is_causal": 1}, opset=23, atol=1e-5)
    yield Sample(kind, [query, key, value, mask[..., :4]], opset=24, atol=1e-5)
    yield Sample(kind, [query, key[:, :, :1], value[:, :, :1]], {"left_window_size": 1}, opset=25, atol=1e-5)


@sampler("RotaryEmbedding")
def tables_shared_by_the_batch(kind, random):
    for interleaved in 0, 1:
        inputs = [normal(random, 2, 3, 4, 6), normal(random, 1, 4, 3), normal(random, 1, 4, 3)]
        yield Sample(kind, inputs, {"interleaved": interleaved}, opset=23)
