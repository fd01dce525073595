import numpy as np

from samples import Sample, sampler


@sampler("ReduceMean")
def sum_beyond_the_type(kind, random):
    for dtype in "i4", "u4":
        largest = np.iinfo(dtype).max
        yield Sample(kind, [np.array([largest, largest - 2], dtype)], expected=[np.array([largest - 1], dtype)])
