"""Nearest and linear resizing, as gathers along one spatial axis after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tfconv.graph.arrays import as_choice, as_number, is_sequence
from tfconv.graph.errors import ArgumentError
from tfconv.graph.tensor import Tensor
from tfconv.ops.array import as_floating, as_tensor, as_type, widened
from tfconv.ops.gather import gather
from tfconv.ops.options import DataFormat, parse_data_format
from tfconv.ops.pooling import spatial_rank
from tfconv.ops.shaping import Size, Sizes, expand_dims, extent
from tfconv.ops.sources import TensorLike
from tfconv.ops.tables import COORDINATES, ROUNDINGS, ResizeTable

_METHODS = ("nearest", "linear", "bilinear", "trilinear")


def resize(
    images: TensorLike,
    size: Size | Sizes | None = None,
    method: str = "linear",
    *,
    scale: float | Sequence[float] | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_ceil",
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    name: str | None = None,
) -> Tensor:
    """Resamples the spatial axes to `size`, or to floor(extent * `scale`), without antialiasing.

    `method` is "nearest" or "linear". `coordinates` and `rounding` take the words of ONNX's
    coordinate_transformation_mode and nearest_mode. The defaults are those of `tf.image.resize`.
    """
    nearest = as_choice(method, _METHODS, "resize: method") == "nearest"
    coordinates = as_choice(coordinates, COORDINATES, "resize: coordinates")
    rounding = as_choice(rounding, ROUNDINGS, "resize: rounding")
    x = (as_tensor if nearest else as_floating)(images, "resize: images")
    rank = spatial_rank("resize", x)
    _, axes, _ = parse_data_format("resize", data_format, rank).split(range(x.ndim))
    if (size is None) == (scale is None):
        raise ArgumentError("resize: give exactly one of size and scale")
    targets = _per_axis(size, rank, "size") if scale is None else _per_axis(scale, rank, "scale")

    y = x if nearest else widened(x)
    # Innermost first: its gather moves the shortest runs, so it had best precede any growth.
    for axis, target in reversed(list(zip(axes, targets, strict=True))):
        factor = None if scale is None else _as_scale(target)
        sizes = (extent(x, axis), target) if scale is None else (extent(x, axis),)
        if nearest:
            y = gather(y, ResizeTable(coordinates, rounding, factor).of(*sizes), axis)
            continue
        below, above, past = (
            ResizeTable(coordinates, part, factor).of(*sizes) for part in ("floor", "ceil", None)
        )
        weight = expand_dims(as_type(past, y.dtype), range(1, x.ndim - axis))
        first = gather(y, below, axis)
        y = first + (gather(y, above, axis) - first) * weight
    return as_type(y, x.dtype, name)


def _per_axis(value: Any, rank: int, name: str) -> list[Any]:
    is_vector = value.ndim > 0 if isinstance(value, Tensor) else is_sequence(value)
    entries = list(value) if is_vector else [value] * rank
    if len(entries) != rank:
        raise ArgumentError(
            f"resize: {name} has {len(entries)} entries; give one number, or {rank} "
            "(one per spatial axis)"
        )
    return entries


def _as_scale(value: Any) -> float:
    scale = as_number(value, "resize: scale")
    if not 0 < scale < math.inf:
        raise ArgumentError(f"resize: scale must be positive and finite, not {scale}")
    return scale
