"""Where the cells of a resized axis come from, as tensors, so that extents may be unknown."""

from __future__ import annotations

from collections.abc import Callable

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.ops.shaping import Size
from tfconv.ops.tables import Range

ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_ceil": lambda positions: tc.floor(positions + 0.5),
    "round_prefer_floor": lambda positions: tc.ceil(positions - 0.5),
    "floor": tc.floor,
    "ceil": tc.ceil,
}


def real(size: Size | float) -> Tensor:
    return tc.cast(size, "float64")


def scaled_extent(extent: Size, scale: Tensor | float) -> Tensor:
    return tc.cast(tc.floor(real(extent) * scale), "int64")


def source_positions(
    coordinates: str,
    extent: Size,
    count: Size,
    scale: Tensor | float | None = None,
    region: tuple[float, float] = (0, 1),
) -> Tensor:
    """The float64 position among `extent` cells of each of `count`, by ONNX's definitions."""
    cells, last = real(Range().of(count)), real(extent) - 1
    steps, several = tc.maximum(real(count) - 1, 1), real(count) > 1
    # Dividing last keeps positions that are exactly whole or half so.
    old, new = (real(extent), tc.maximum(real(count), 1)) if scale is None else (1.0, scale)
    centres = (cells + 0.5) * old / new
    match coordinates:
        case "half_pixel":
            return centres - 0.5
        case "half_pixel_symmetric":
            return centres - 0.5 + (real(extent) - real(count) * old / new) / 2
        case "pytorch_half_pixel":
            return tc.where(several, centres - 0.5, 0)
        case "tf_half_pixel_for_nn":
            return centres
        case "align_corners":
            return cells * last / steps
        case "asymmetric":
            return cells * old / new
        case "tf_crop_and_resize":
            start, end = region
            spread = start * last + cells * (end - start) * last / steps
            return tc.where(several, spread, (start + end) / 2 * last)
    raise ValueError(f"coordinate_transformation_mode is {coordinates!r}")


def clamped(positions: Tensor, extent: Size) -> Tensor:
    return tc.clip(positions, 0, real(extent) - 1)
