"""Sizes that are ints where they are known, and 0-d tensors where they depend on a feed."""

from __future__ import annotations

from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.ops import shaping
from tfconv.ops.arithmetic import maximum
from tfconv.ops.array import SIZE_DTYPE, cast
from tfconv.ops.folding import integers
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
