"""Any convolution on any device, as one product with a matrix of the input's windows."""

from dataclasses import dataclass
from typing import Any

from prism_passes.analysis import Constraints, Shaped
from prism_passes.analysis.shapes.reductions import conv, has_explicit_pads
from prism_passes.backend.emit import views
from prism_passes.backend.emit.function import FunctionBuilder, Read, TensorValue
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.linalg.windows import padded, sliding
from prism_passes.backend.selection import Kernel, selects
from prism_passes.rewrite import Tensor, require
from prism_passes.rules.idioms import product
from prism_passes.rules.spatial.convolution import biased, conv_windows


@selects("Conv", cost=1)
def by_product(device: Device, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """The whole batch makes one product, so that small images fill the tiles too."""
    require(has_explicit_pads(**geometry), "its pads are not explicit")
    require(group == 1 or w.type.size(1) != 1, "plain loops are faster")
    patches = Patches(group, **geometry)(x, w, b)
    maps, depth, (batch, *counts) = w.shape[0], product(w.shape[1:]), patches.shape[x.rank :]
    y = w.reshape([group, maps // group, depth]) @ patches.reshape([group, depth, batch * product(counts)])
    return biased(y.reshape([maps, batch, product(counts)]).swap(0, 1).reshape([batch, maps, *counts]), b)


@dataclass(frozen=True)
class Patches(Kernel, name="patches"):
    """[group, depth, *taps, batch, *counts] for a Conv with these operands and attributes."""

    group: int
    auto_pad: str
    kernel_shape: list[int] | None = None
    pads: list[int] | None = None
    strides: list[int] | None = None
    dilations: list[int] | None = None

    def infer(self, c: Constraints, x: Shaped, w: Shaped, b: Shaped | None = None) -> Shaped:
        y = conv(c, x, w, b, **vars(self))
        assert y is not None
        return x.with_shape([self.group, *w.shape[1:], y.shape[0], *y.shape[2:]])

    def launch(self, f: FunctionBuilder, result: Shaped, x: TensorValue, w: TensorValue, *_: Any) -> TensorValue:
        steps = {"auto_pad": self.auto_pad, "pads": self.pads, "strides": self.strides, "dilations": self.dilations}
        image = padded(f, x, windows := conv_windows(x, w, **steps))  # type: ignore[arg-type]
        image = views.reshape(f, image, [x.shape[0], *result.shape[:2], *image.shape[2:]])
        read: Read = image, [x.rank, 0, 1, *sliding(windows, x.rank + 1, 2)]
        return f.compute(x.dtype, result.shape, lambda value: value, [read])
