"""The layouts and padding of sliding windows in any format, at sizes that may be unknown."""

from __future__ import annotations

from collections.abc import Sequence

from tfconv.graph.tensor import Tensor
from tfconv.ops.arithmetic import maximum
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.options import Padding
from tfconv.ops.padding import AxisPadding, padded_axis, per_axis, transposed_extent
from tfconv.ops.pooling import PoolOp
from tfconv.ops.shaping import Size, transpose

Windowed = ConvolutionOp | PoolOp
# The cells before and after each spatial axis.
Sides = Sequence[tuple[Size, Size]]


def to_channels_last(x: Tensor) -> Tensor:
    return transpose(x, [0, *range(2, x.ndim), 1])


def to_channels_first(x: Tensor) -> Tensor:
    return transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def sides_of(op: Windowed, extents: Sequence[Size], taps: Sequence[Size]) -> Sides:
    """What the op pads an input of these spatial extents with."""
    paddings = per_axis(op.padding, len(taps))
    return list(map(window_pads, extents, taps, op.strides, op.dilations, paddings))


def transposed_sizes(op: Windowed, positions: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
    """The spatial extents of a transposed convolution that is given none."""
    paddings = per_axis(op.padding, len(taps))
    return list(map(_transposed_size, positions, taps, op.strides, op.dilations, paddings))


def window_pads(
    extent: Size, taps: Size, stride: int, dilation: int, padding: AxisPadding
) -> tuple[Size, Size]:
    """The pads of `padded_axis`, as ints wherever they do not depend on an unknown size."""
    if isinstance(extent, int) and isinstance(taps, int):
        axis = padded_axis(extent, taps, stride, dilation, padding)
        return axis.before, axis.after
    overlap = (taps - 1) * dilation
    match padding:
        case Padding.VALID:
            return 0, 0
        case Padding.SAME:
            total = overlap if stride == 1 else maximum(overlap - (extent - 1) % stride, 0)
            return total // 2, total - total // 2
        case Padding.CAUSAL:
            return overlap, 0
        case Padding.FULL:
            return overlap, overlap
        case _:
            return padding


def _transposed_size(
    positions: Size, taps: Size, stride: int, dilation: int, padding: AxisPadding
) -> Size:
    """`transposed_extent` for sizes that may be unknown."""
    if isinstance(positions, int) and isinstance(taps, int):
        return transposed_extent(positions, taps, stride, dilation, padding)
    if padding in (Padding.SAME, Padding.CAUSAL):
        return positions * stride
    covered = (positions - 1) * stride + (taps - 1) * dilation + 1
    return covered - sum(window_pads(covered, taps, stride, dilation, padding))
