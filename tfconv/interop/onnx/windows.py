"""Sliding windows in ONNX's layouts, for both import and export."""

from __future__ import annotations

from typing import Any

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.windows import Sides


def fixed_sides(sides: Sides) -> list[tuple[int, int]] | None:
    """The same pairs if none depends on a feed or crops."""
    fixed = [(a, b) for a, b in sides if isinstance(a, int) and isinstance(b, int)]
    return fixed if len(fixed) == len(sides) and min(map(min, fixed)) >= 0 else None


def pad_spatial(x: Tensor, sides: Sides, fill: Any = 0) -> Tensor:
    """Pads a channels-first tensor."""
    return tc.pad(x, [(0, 0), (0, 0), *sides], constant_values=fill)


def negated(sides: Sides) -> Sides:
    return [(-before, -after) for before, after in sides]


def taps_first(filter: Tensor) -> Tensor:
    """From ONNX's layout to tfconv's, for convolutions and transposed ones alike."""
    return tc.transpose(filter, [*range(2, filter.ndim), 1, 0])


def taps_last(filter: Tensor) -> Tensor:
    return tc.transpose(filter, [-1, -2, *range(filter.ndim - 2)])
