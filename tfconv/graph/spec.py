"""What is known of a tensor without computing it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeGuard

import numpy as np

# None stands for an extent that is not known yet. The rank is always known.
Shape = tuple[int | None, ...]

# NumPy's highest rank: a longer array cannot be a shape.
_MOST_VALUES = 64


class Spec(NamedTuple):
    dtype: np.dtype
    shape: Shape
    # For a small array that may take part in shape arithmetic: its entries in row-major order,
    # with None for those that are not known.
    values: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Spec:
        """All that a shape rule may learn from an array."""
        spec = cls(array.dtype, array.shape)
        return spec.holding(array) if spec.may_hold_values else spec

    @property
    def may_hold_values(self) -> bool:
        # Floats take part as scale factors, so only as scalars and vectors.
        kinds = "biuf" if len(self.shape) <= 1 else "biu"
        small = is_known(self.shape) and math.prod(self.shape) <= _MOST_VALUES
        return small and self.dtype.kind in kinds

    def holding(self, entries: np.ndarray) -> Spec:
        """This spec with the given entries, of which any may be None."""
        values = tuple(entries.ravel().tolist())
        if self.dtype.kind == "f":
            # Specs are cache keys, and neither NaN nor -0.0 compares as its bits do.
            values = tuple(None if repr(value) in ("nan", "-0.0") else value for value in values)
        unknown = values and all(value is None for value in values)
        return Spec(self.dtype, self.shape, None if unknown else values)

    def entries(self) -> np.ndarray:
        """The values as an array of objects. The shape must be known."""
        shape = known(self.shape)
        if self.values is None:
            return np.full(shape, None)
        return np.array(self.values, object).reshape(shape)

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
