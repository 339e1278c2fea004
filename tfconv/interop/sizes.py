"""Sizes that are ints where they are known, and 0-d tensors where they depend on a feed."""

from __future__ import annotations

from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.ops import shaping
from tfconv.ops.arithmetic import maximum
from tfconv.ops.array import SIZE_DTYPE, cast
from tfconv.ops.folding import integers
from tfconv.ops.options import Padding
from tfconv.ops.padding import AxisPadding, padded_axis, transposed_extent
from tfconv.ops.shaping import Size


def entries(vector: Tensor, what: str) -> list[Size]:
    """Each entry of an integer vector, as an int where it is known."""
    values = integers(vector.spec, 1, what)
    return [
        cast(vector[index], SIZE_DTYPE) if value is None else value
        for index, value in enumerate(values)
    ]


def fixed_size(size: Size, what: str) -> int:
    if isinstance(size, Tensor):
        raise UnsupportedError(f"{what} must be fixed, and not depend on a feed")
    return size


def fixed_extent(tensor: Tensor, axis: int, what: str) -> int:
    return fixed_size(
        shaping.extent(tensor, axis), f"axis {axis} of {what} {list(tensor.spec.shape)}"
    )


def at_least_zero(size: Size) -> Size:
    return maximum(size, 0) if isinstance(size, Tensor) else max(size, 0)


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


def transposed_size(
    positions: Size, taps: Size, stride: int, dilation: int, padding: AxisPadding
) -> Size:
    """`transposed_extent` for sizes that may be unknown."""
    if isinstance(positions, int) and isinstance(taps, int):
        return transposed_extent(positions, taps, stride, dilation, padding)
    if padding in (Padding.SAME, Padding.CAUSAL):
        return positions * stride
    covered = (positions - 1) * stride + (taps - 1) * dilation + 1
    return covered - sum(window_pads(covered, taps, stride, dilation, padding))
