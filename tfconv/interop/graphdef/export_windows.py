"""The rewrites that exported convolutions and pools have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfconv.graph.tensor import Tensor
from tfconv.interop.windows import Sides, Windowed, sides_of
from tfconv.ops.options import Padding, Pads
from tfconv.ops.pad import pad
from tfconv.ops.shaping import Size, extents


def as_one_row(op: Windowed) -> dict[str, Any]:
    """The attributes of a 1-D op, for images that are one cell high."""
    padding: Padding | Pads = op.padding
    if not isinstance(padding, Padding):
        padding = ((0, 0), *padding)
    return {"padding": padding, "strides": (1, *op.strides), "dilations": (1, *op.dilations)}


def is_padded_wrongly(op: Windowed, taps: Sequence[int | None]) -> bool:
    """TensorFlow's plain 3-D kernels crop the input where SAME needs less than no padding."""
    skips_cells = any(stride > (count or 1) for stride, count in zip(op.strides, taps, strict=True))
    return len(taps) == 3 and op.padding is Padding.SAME and skips_cells


def spatial_pads(op: Windowed, x: Tensor, taps: Sequence[Size]) -> Sides:
    _, sizes, _ = op.data_format.split(extents(x))
    return sides_of(op, sizes, taps)


def pad_spatially(x: Tensor, pads: Sides, fill: Any = 0) -> Tensor:
    """`x` has its channels last."""
    return pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)


def window_attributes(op: Windowed) -> dict[str, Any]:
    """Those of TensorFlow's op, for a channels-last one in 2 or 3 dimensions."""
    attributes: dict[str, Any] = {
        "strides": (1, *op.strides, 1),
        "data_format": "NHWC" if len(op.strides) == 2 else "NDHWC",
    }
    if isinstance(op.padding, Padding):
        return attributes | {"padding": op.padding.value}
    pads = [side for pair in ((0, 0), *op.padding, (0, 0)) for side in pair]
    return attributes | {"padding": "EXPLICIT", "explicit_paddings": pads}
