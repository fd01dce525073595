import numpy as np

from prism_passes.rules.quantization.packing import FORMATS
from samples import Sample, codes, sampler


@sampler("DequantizePacked")
def random_bytes(kind, random):
    """Among so many blocks, some scales are subnormal, infinite or NaN."""
    for name, (elements, size, _) in FORMATS.items():
        yield Sample(
            kind, [codes(random, 64 * size)], {"format": name, "shape": [32, 2 * elements]}, 29, rtol=1e-6, atol=0
        )
    infinite = np.array([0, 0x7C, *range(32)], "u1")
    yield Sample(kind, [infinite], {"format": "gguf:q8_0", "shape": [32]}, 29)


@sampler("Pack")
def widest_groups(kind, random):
    yield Sample(kind, [codes(random, 45, 2) % 3], {"radix": 3, "group_size": 39, "axis": 0, "output_type": 12}, 29)


@sampler("Unpack")
def widest_groups_back(kind, random):
    yield Sample(kind, [codes(random, 2, 21), np.array(17)], {"radix": 128, "group_size": 8}, 29)
