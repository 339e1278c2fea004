"""The one N-d geometry and the three primitives that every convolution reduces to."""

from __future__ import annotations

import enum
import math

import attrs
import numpy as np

from tfconv.ops.expression import Expression


class Primitive(enum.Enum):
    """The partial derivatives of the sum of x[o * stride + j * dilation - before] * w[j] * dy[o].

    Each is computed from the other two operands, given in the order shown.
    """

    FORWARD = "forward"  # (x, w) -> y
    INPUT_GRADIENT = "input gradient"  # (dy, w) -> dx
    FILTER_GRADIENT = "filter gradient"  # (x, dy) -> dw


def window_reach(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


@attrs.frozen
class Axis:
    """One spatial axis, with its padding resolved. A negative pad crops."""

    extent: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """How many input cells a window spans."""
        return window_reach(self.taps, self.dilation)

    @property
    def padded_extent(self) -> int:
        return self.before + self.extent + self.after

    @property
    def overhangs(self) -> bool:
        """Whether the window is too wide for the input.

        TensorFlow rounds the output's extent toward zero, so a near miss is just empty.
        """
        return self.extent > 0 and self.reach - self.padded_extent >= 2 * self.stride

    @property
    def positions(self) -> int:
        """The output's extent."""
        return max((self.padded_extent - self.reach) // self.stride + 1, 0)


@attrs.frozen
class Geometry:
    """Every size of one convolution. Channels are counted per group."""

    batch: int
    axes: tuple[Axis, ...]
    groups: int
    in_channels: int
    out_channels: int
    channels_first: bool = False

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._arranged([axis.extent for axis in self.axes], self.in_channels)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._arranged([axis.positions for axis in self.axes], self.out_channels)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        taps = (axis.taps for axis in self.axes)
        return (*taps, self.in_channels, self.groups * self.out_channels)

    @property
    def flops(self) -> int:
        """Operations of the plain sum, which is the same for all three primitives."""
        positions = math.prod(axis.positions for axis in self.axes)
        return 2 * self.batch * positions * math.prod(self.filter_shape)

    def _arranged(self, extents: list[int], channels: int) -> tuple[int, ...]:
        if self.channels_first:
            return (self.batch, self.groups * channels, *extents)
        return (self.batch, *extents, self.groups * channels)


@attrs.frozen
class Convolution:
    """One primitive at known sizes: all that an engine needs to choose its kernels."""

    primitive: Primitive
    geometry: Geometry
    dtype: np.dtype  # of the result
    # A depthwise filter is shaped unlike `geometry.filter_shape` but holds the same cells in the
    # same order, so engines read filters flat and give their result this shape.
    result_shape: tuple[int, ...]
    # Whether preparing the filter is paid once rather than on every run.
    constant_filter: bool = False
    # The bytes of all the program's constant filters, which tell whether this one is still cached.
    all_filter_bytes: int = 0
    # What is applied to the result of a forward pass or an input gradient. Its first input is that
    # result, its only result has the same shape and dtype, and its other inputs are more operands
    # of the kernel, after the usual two. `epilogue_shapes` are theirs: each is the result's, or has
    # one cell, or one cell per channel, and has the result's rank.
    epilogue: Expression | None = None
    epilogue_shapes: tuple[tuple[int, ...], ...] = ()
    # Where they do not follow from `dtype`: those of the two operands, and of the arithmetic.
    mixed: tuple[np.dtype, np.dtype, np.dtype] | None = None
