"""Insisting on sizes that do not depend on a feed."""

from __future__ import annotations

from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.ops.shaping import Size, extent


def fixed_size(size: Size, what: str) -> int:
    if isinstance(size, Tensor):
        raise UnsupportedError(f"{what} must be fixed, and not depend on a feed")
    return size


def fixed_extent(tensor: Tensor, axis: int, what: str) -> int:
    return fixed_size(extent(tensor, axis), f"axis {axis} of {what} {list(tensor.spec.shape)}")
