"""onnxruntime gives the expected results. What only its GPU kernels take is first restated for the others."""

from dataclasses import replace

import numpy as np

from samples import microsoft, normal, same_as, sampler


def int32(*values):
    return np.array(values, "i4")


def padding_masks(random, queries, keys):
    yield int32(keys, 2)
    yield int32([1] * keys, [0, *[1] * (keys - 2), 0])
    yield int32([1] * keys, [0] * keys)
    yield random.integers(0, 2, (2, queries, keys), "i4") | np.eye(1, keys, dtype="i4")


@sampler("MultiHeadAttention")
def multi_head(kind, random):
    q, k, v = (normal(random, 2, 3, 8) for _ in range(3))
    heads, bias, past = {"num_heads": 2}, normal(random, 24), [normal(random, 2, 2, 2, 4) for _ in range(2)]
    plain = microsoft(kind, [q, k, v], heads)
    yield plain
    yield microsoft(kind, [q, normal(random, 2, 5, 8), normal(random, 2, 5, 6), bias[:22]], heads | {"scale": 0.3})
    yield microsoft(kind, [q, *past, bias], heads)
    with_scores = microsoft(kind, [q, k, v, bias, None, normal(random, 1, 2, 3, 5), *past], heads, outputs=4)
    yield same_as(with_scores, with_scores.inputs)
    for mask in padding_masks(random, 3, 5):
        options = heads | {"unidirectional": 1, "mask_filter_value": -3.0}
        yield microsoft(kind, [q, k, v, None, mask, None, *past], options, outputs=3)
    yield microsoft(kind, [q, k, v, None, int32(3, 2, 0, 3, 6, 0, 3, 6)], heads)
    yield microsoft(kind, [q, k, v], heads | {"unidirectional": 2})
    for queries in 1, 2:
        yield microsoft(kind, [q[:, :queries], k, v], heads | {"unidirectional": 1})
    stacked = np.stack([x.reshape(2, 3, 2, 4) for x in (q, k, v)], 3)
    yield same_as(plain, [stacked])
    yield same_as(plain, [q, stacked[:, :, :, 1:]])


@sampler("Attention")
def with_projection(kind, random):
    x, weights, bias, heads = normal(random, 2, 3, 5), normal(random, 5, 24) / 2, normal(random, 24), {"num_heads": 2}
    for mask in None, int32(3, 2, 1, 0), *padding_masks(random, 3, 3):
        yield microsoft(kind, [x, weights, bias, mask], heads | {"mask_filter_value": -3.0})
    yield microsoft(kind, [x, weights[:, :22], bias[:22], int32(3, 1)], heads | {"qkv_hidden_sizes": [8, 8, 6]})
    yield microsoft(kind, [x, weights, bias, None, None, normal(random, 2, 2, 3, 3)], heads)
    inputs = [x, weights, bias, None, normal(random, 2, 2, 2, 4, 4)]
    yield microsoft(kind, inputs, heads | {"unidirectional": 1, "scale": 0.2}, outputs=2)


@sampler("RotaryEmbedding")
def by_position(kind, random):
    def tables(width):
        return normal(random, 9, width), normal(random, 9, width)

    positions = random.integers(0, 9, (2, 3))
    yield microsoft(kind, [normal(random, 2, 3, 16), positions, *tables(4)])
    yield microsoft(kind, [normal(random, 2, 2, 3, 8), np.array([4]), *tables(4)], {"interleaved": 1})
    yield microsoft(
        kind, [normal(random, 2, 3, 16), positions, *tables(2)], {"num_heads": 2, "rotary_embedding_dim": 4}
    )


@sampler("GroupQueryAttention")
def grouped(kind, random):
    def sample(lengths, queries, room, extra=(), outputs=3, **attributes):
        batch, total = len(lengths), max(lengths)
        new = [normal(random, batch, queries, heads * 32) for heads in (4, 2, 2)]
        past = [None if room is None else normal(random, batch, 2, room, 32) for _ in range(2)]
        inputs = [*new, *past, int32(*lengths) - 1, np.array(total, "i4"), *extra]
        return microsoft(kind, inputs, {"num_heads": 4, "kv_num_heads": 2} | attributes, outputs=outputs)

    def tables(width):
        angles = normal(random, 12, width)
        return np.cos(angles), np.sin(angles)

    yield sample([5, 3], 1, 4)
    yield sample([3, 3], 3, None)
    yield sample([4, 2], 4, 0, tables(16), do_rotary=1)
    yield sample([5, 3], 1, 9, tables(8), do_rotary=1, rotary_interleaved=1)
    yield sample([7], 3, 4, local_window_size=2, softcap=1.5, scale=0.4)
    yield sample([4, 2], 4, None, local_window_size=1)
    yield sample([4, 2], 4, None, causal=0)
    yield sample([3, 3], 3, None, smooth_softmax=1)
    yield sample([5, 3], 1, 4, [*tables(16), np.array([[7], [1]])], do_rotary=1)
    yield sample([3, 3], 3, 0, [*tables(16), np.array([[7, 2, 4], [1, 2, 3]])], do_rotary=1)
    yield sample([6], 2, 9, [None, None, None, normal(random, 1, 4, 2, 6), normal(random, 4)])
    yield sample([6], 2, 4, outputs=4, qk_output=2)
    yield sample([6, 4], 2, 8, [*[None] * 9, int32(2, 2)])
    for lengths, queries, room in ([5, 3], 1, 5), ([6], 3, 8), ([3], 3, 3):  # another layer has filled the cache
        shared = sample(lengths, queries, room, tables(16), do_rotary=1)
        q, k, v, *rest = shared.inputs
        yield replace(shared, inputs=[q, k[:, :0], v[:, :0], *rest])
    blinding = normal(random, 1, 1, 2, 6)
    blinding[..., 0, :] = -np.inf
    yield sample([6], 2, 4, [None, None, None, blinding])
    yield sample([5, 3], 1, 4, [*tables(16), np.array([[7, 2, 4], [1, 2, 3]])], do_rotary=1)
    yield sample([6], 2, 4, [*tables(16), np.array([[7, 2, 4]])], do_rotary=1)
    yield sample([6], 2, 4, tables(16), do_rotary=1, rotary_interleaved=2)
    base = sample([6], 2, 4, tables(16), do_rotary=1)
    q, k, v, *rest = base.inputs
    yield replace(base, inputs=[np.concatenate([q, k, v], 2), None, None, *rest])
    weights = [normal(random, 32), normal(random, 32)]
    normalized = [
        (h / np.sqrt((h * h).mean(3, keepdims=True) + 1e-6) * weight).reshape(1, 2, -1)
        for h, weight in zip((x.reshape(1, 2, -1, 32) for x in (q, k)), weights, strict=True)
    ]
    yield same_as(replace(base, inputs=[*normalized, v, *rest]), [*base.inputs, *[None] * 5, *weights])
