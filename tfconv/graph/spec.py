"""What is known of a tensor without computing it."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeGuard

import numpy as np

# None stands for an extent that is not known yet. The rank is always known.
Shape = tuple[int | None, ...]

# NumPy's highest rank: a longer vector cannot be a shape.
_LONGEST_SIZES = 64


class Spec(NamedTuple):
    dtype: np.dtype
    shape: Shape
    # For an integer vector that may serve as a shape: its entries, as far as they are known.
    values: Shape | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Spec:
        """All that a shape rule may learn from an array."""
        holds_sizes = array.ndim == 1 and array.dtype.kind in "iu" and array.size <= _LONGEST_SIZES
        return cls(array.dtype, array.shape, tuple(array.tolist()) if holds_sizes else None)

    @property
    def nbytes(self) -> int:
        return math.prod(known(self.shape)) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_known(shape: Shape | None) -> TypeGuard[tuple[int, ...]]:
    return shape is not None and None not in shape


def known(shape: Shape) -> tuple[int, ...]:
    """The shape itself, at a stage where every extent has been resolved."""
    assert is_known(shape)
    return shape


def compatible(first: Shape, second: Shape) -> bool:
    """Whether one array could have both shapes."""
    return len(first) == len(second) and all(
        a == b or a is None or b is None for a, b in zip(first, second, strict=True)
    )
