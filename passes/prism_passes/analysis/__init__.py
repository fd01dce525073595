"""What is known of values ahead of time. The names here are the language of shape functions."""

from prism_passes.analysis.dims import Dim
from prism_passes.analysis.shaped import Constraints, Shaped, infers
