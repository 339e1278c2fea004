"""What gets measured: a layer, one of its passes, and the operands.

Arrays are channels last and filters are [taps..., in / groups, out], whatever the layer's layout;
each contender rearranges them before the clock starts.
"""

from __future__ import annotations

import enum
import math
from typing import TypeVar

import attrs
import numpy as np

Shape = tuple[int, ...]
Item = TypeVar("Item")

MOST_FLOPS_WITHOUT_FFT = 1e10


class Pass(enum.Enum):
    FORWARD = "forward"  # (x, w) -> y
    INPUT_GRADIENT = "input"  # (dy, w) -> dx
    FILTER_GRADIENT = "filter"  # (x, dy) -> dw


@attrs.frozen
class Layer:
    """One convolution. Its arithmetic is kept apart from tfconv's, so that it can check it."""

    name: str
    batch: int
    extents: Shape
    in_channels: int
    out_channels: int
    taps: Shape
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    dtype: str = "float32"
    channels_first: bool = False
    padded: bool = True

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def strides(self) -> Shape:
        return tuple(self.stride if extent > 1 else 1 for extent in self.extents)

    @property
    def dilations(self) -> Shape:
        return tuple(self.dilation if taps > 1 else 1 for taps in self.taps)

    @property
    def reaches(self) -> Shape:
        return tuple((taps - 1) * self.dilation + 1 for taps in self.taps)

    @property
    def pads(self) -> tuple[tuple[int, int], ...]:
        """Size-keeping, and symmetric at any stride: PyTorch must copy to pad unevenly."""
        return tuple(((r - 1) // 2, r // 2) if self.padded else (0, 0) for r in self.reaches)

    @property
    def pads_before(self) -> Shape:
        return tuple(before for before, _ in self.pads)

    @property
    def pads_after(self) -> Shape:
        return tuple(after for _, after in self.pads)

    @property
    def positions(self) -> Shape:
        """The output's extents."""
        return tuple(slack // self.stride + 1 for slack in self._slacks)

    @property
    def remainders(self) -> Shape:
        """Padded cells past the last window: a transposed convolution's output padding."""
        return tuple(slack % self.stride for slack in self._slacks)

    @property
    def _slacks(self) -> Shape:
        axes = zip(self.extents, self.pads, self.reaches, strict=True)
        return tuple(extent + sum(pad) - reach for extent, pad, reach in axes)

    @property
    def input_shape(self) -> Shape:
        return (self.batch, *self.extents, self.in_channels)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, *self.positions, self.out_channels)

    @property
    def filter_shape(self) -> Shape:
        return (*self.taps, self.in_channels // self.groups, self.out_channels)

    @property
    def flops(self) -> int:
        """Operations of the plain sum, which is the same for all three passes."""
        return 2 * self.batch * math.prod(self.positions) * math.prod(self.filter_shape)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels

    @property
    def is_plain_filtering(self) -> bool:
        """Whether a signal-processing library can do it: one channel, no gaps, size kept."""
        ones = (self.in_channels, self.out_channels, self.stride, self.dilation)
        return self.padded and all(value == 1 for value in ones)

    def __str__(self) -> str:
        parts = [
            f"{self.batch} × {'×'.join(map(str, self.extents))}",
            f"{self.in_channels}→{self.out_channels}",
            f"{'×'.join(map(str, self.taps))} taps",
        ]
        counts = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        parts += [f"{word} {count}" for word, count in counts.items() if count > 1]
        if self.dtype != "float32":
            parts.append(self.dtype)
        if self.channels_first:
            parts.append("channels first")
        return ", ".join(parts)


@attrs.frozen
class Sweep:
    """A run of calls of a 1-D layer, each on a new length up to the layer's own."""

    calls: int
    shortest: int


@attrs.frozen
class Problem:
    """One pass of one layer."""

    layer: Layer
    pass_: Pass = Pass.FORWARD
    # Whether tfconv may treat the filter as a constant. Inference engines always do.
    constant_filter: bool = attrs.field()
    sweep: Sweep | None = None

    @constant_filter.default
    def _only_in_forward(self) -> bool:
        return self.pass_ is Pass.FORWARD

    def __str__(self) -> str:
        return f"{self.layer.name} ({self.layer}), {self.pass_.value}"

    @property
    def label(self) -> str:
        return f"{self.layer.name} {self.pass_.value}"

    @property
    def needs_fft(self) -> bool:
        """Whether it takes seconds to hours tap by tap, and milliseconds by FFT."""
        return self.layer.is_plain_filtering and self.flops > MOST_FLOPS_WITHOUT_FFT

    def operands_among(self, x: Item, w: Item, y: Item) -> tuple[Item, Item]:
        return {Pass.FORWARD: (x, w), Pass.INPUT_GRADIENT: (y, w), Pass.FILTER_GRADIENT: (x, y)}[
            self.pass_
        ]

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the two operands and the result."""
        x, w, y = self.layer.input_shape, self.layer.filter_shape, self.layer.output_shape
        results = {Pass.FORWARD: y, Pass.INPUT_GRADIENT: x, Pass.FILTER_GRADIENT: w}
        return (*self.operands_among(x, w, y), results[self.pass_])

    @property
    def flops(self) -> float:
        if self.sweep is None:
            return self.layer.flops
        mean_fraction = (1 + self.sweep.shortest / self.layer.extents[0]) / 2
        return self.sweep.calls * mean_fraction * self.layer.flops

    def random_operands(self) -> tuple[np.ndarray, np.ndarray]:
        """Normal data, the same on every call."""
        rng = np.random.default_rng(0)
        first, second, _ = self.shapes
        dtype = self.layer.dtype
        return rng.standard_normal(first).astype(dtype), rng.standard_normal(second).astype(dtype)
