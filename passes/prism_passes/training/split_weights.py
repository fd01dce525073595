"""Exporters write a tied weight as two copies, or as a matrix and its transpose, which then train apart."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array
from prism_passes.training.parameters import float_type, initializers

Loaders = Mapping[str, Callable[[], Array]]

_SAMPLED_LINES = 48


def warn_of_split_weights(program: Program, trained: Collection[str], loaders: Loaders) -> None:
    for first, second in _equal_pairs(program, loaders):
        if first in trained or second in trained:
            program.warn(
                f"'{first}' and '{second}' look like one tied weight that the exporter split, so each gets only its "
                "own part of the gradient; add the two, or export with onnx_prism.torch.export"
            )


def _equal_pairs(program: Program, loaders: Loaders) -> Iterator[tuple[str, str]]:
    by_sizes = defaultdict[object, list[str]](list)
    for name, value in initializers(program).items():
        if name in loaders and (tensor := float_type(program, value)) and tensor.shape and tensor.rank == 2:
            by_sizes[tensor.dtype, frozenset(tensor.shape)].append(name)
    for names in by_sizes.values():
        if len(names) > 1:
            yield from _equal_samples({name: _sample(loaders[name]()) for name in names})


def _equal_samples(samples: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    by_corners = defaultdict[object, list[str]](list)
    for name, sample in samples.items():
        # Weights that start out as one number, such as 0, are equal without being tied.
        if sample.size and (sample != sample.flat[0]).any():
            by_corners[sample.flat[0].item(), sample.flat[-1].item()].append(name)
    for names in by_corners.values():
        for first, second in itertools.combinations(names, 2):
            if np.array_equal(samples[first], samples[second]) or np.array_equal(samples[first], samples[second].T):
                yield first, second


def _sample(matrix: Array) -> Array:
    """A grid of its elements, so that a weight in a file is hardly read."""
    rows, columns = (np.linspace(0, size - 1, min(size, _SAMPLED_LINES)).astype(int) for size in matrix.shape)
    return np.asarray(matrix[np.ix_(rows, columns)])
