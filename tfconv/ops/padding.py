"""Turning a padding mode into the pads of one axis."""

from __future__ import annotations

from tfconv.ops.geometry import Axis, window_reach
from tfconv.ops.options import Padding, Pads

AxisPadding = Padding | tuple[int, int]


def per_axis(padding: Padding | Pads, rank: int) -> tuple[AxisPadding, ...]:
    return (padding,) * rank if isinstance(padding, Padding) else padding


def padded_axis(extent: int, taps: int, stride: int, dilation: int, padding: AxisPadding) -> Axis:
    pads = _pads(extent, window_reach(taps, dilation), stride, padding)
    return Axis(extent, taps, stride, dilation, *pads)


def transposed_extent(
    positions: int, taps: int, stride: int, dilation: int, padding: AxisPadding
) -> int:
    """The usual choice among the input extents that give `positions` outputs.

    It undoes the division by the stride where the mode keeps sizes, and is the smallest otherwise.
    """
    if positions == 0 or padding in (Padding.SAME, Padding.CAUSAL):
        return positions * stride
    reach = window_reach(taps, dilation)
    covered = (positions - 1) * stride + reach
    return covered - sum(_pads(covered, reach, stride, padding))


def _pads(extent: int, reach: int, stride: int, padding: AxisPadding) -> tuple[int, int]:
    match padding:
        case Padding.VALID:
            return 0, 0
        case Padding.SAME:
            last_start = (extent - 1) // stride * stride
            total = max(last_start + reach - extent, 0)
            return total // 2, total - total // 2
        case Padding.CAUSAL:
            return reach - 1, 0
        case Padding.FULL:
            return reach - 1, reach - 1
        case _:
            return padding
