"""The window functions, and the filters of MelWeightMatrix."""

import math
from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, FLOAT64, DType
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, arange, constant, op
from prism_passes.rules.idioms.axes import scalar
from prism_passes.rules.idioms.sizes import as_size, size_as


def _working_type(output_datatype: int) -> DType:
    return FLOAT64 if types.dtype_of(output_datatype) == FLOAT64 else FLOAT32


def _sum_of_cosines(size: Tensor, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Tensor:
    """A symmetric window of one sample has no period, and the standard's formula makes it NaN."""
    dtype = _working_type(output_datatype)
    count = as_size(scalar(size))
    angles = arange(count).cast(dtype) * (2 * math.pi / size_as(count if periodic else count - 1, dtype))
    window = constant(coefficients[0], dtype)
    for multiple, coefficient in enumerate(coefficients[1:], 1):
        window += coefficient * op.Cos(angles if multiple == 1 else multiple * angles)
    return window


@decomposition("HannWindow", since=17)
def raised_cosine(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _sum_of_cosines(size, [0.5, -0.5], periodic, output_datatype)


@decomposition("HammingWindow", since=17)
def cosine_on_a_pedestal(
    size: Tensor, *, alpha: float, beta: float, periodic: int, output_datatype: int, opset: int
) -> Tensor:
    """Before opset 29 the coefficients were fixed, and not at today's defaults."""
    return _sum_of_cosines(size, [alpha, -beta] if opset >= 29 else [25 / 46, -21 / 46], periodic, output_datatype)


@decomposition("BlackmanWindow", since=17)
def two_cosines(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _sum_of_cosines(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@decomposition("MelWeightMatrix", since=17)
def triangular_filters(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    """The corners are evenly spaced in log(700 + hertz) and rounded down to bins, for which float32 is too coarse."""
    corners = as_size(scalar(num_mel_bins)) + 2
    length = as_size(scalar(dft_length))
    low, high = (1 + scalar(edge).cast(FLOAT64) / 700 for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = 700 * (low * op.Pow(high / low, arange(corners).cast(FLOAT64) / size_as(corners, FLOAT64)) - 1)
    dtype = _working_type(output_datatype)
    bins = op.Floor(size_as(length + 1, FLOAT64) * hertz / scalar(sample_rate).cast(FLOAT64)).cast(dtype)
    left, peak, right = bins.slice(0, 0, -2), bins.slice(0, 1, -1), bins.slice(0, 2)
    distance = arange(length // 2 + 1).cast(dtype).unsqueeze(1) - peak
    width = op.Max(op.Where(distance < 0, peak - left, right - peak), 1)
    return op.Max(width - op.Abs(distance), 0) / width
