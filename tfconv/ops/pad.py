"""Padding a tensor, with a constant or with its own cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.graph.arrays import as_choice, is_sequence
from tfconv.graph.errors import ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Node, Tensor, apply, renamed
from tfconv.ops.array import SIZE_DTYPE, as_tensor, as_type, of_one_dtype
from tfconv.ops.broadcasting import sum_like, zeros_like
from tfconv.ops.elementwise import where
from tfconv.ops.folding import integers
from tfconv.ops.gather import gather
from tfconv.ops.options import BOUNDARIES
from tfconv.ops.shaping import Size, as_sizes, extent, identity, reshape
from tfconv.ops.sources import TensorLike
from tfconv.ops.tables import BoundaryIndices


@attrs.frozen
class Pad(Op):
    """Operands: the tensor, [rank, 2] pads of which a negative one crops, and a 0-d fill."""

    size_operands = (1,)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, pads, fill = operands
        if fill.shape:
            raise ShapeError(f"pad: constant_values must be a scalar, not {fill}")
        sizes: list[int | None] = []
        for size, (before, after) in zip(x.shape, _pairs(pads, x), strict=True):
            if size is None or before is None or after is None:
                sizes.append(None)
            elif before + size + after < 0:
                raise ShapeError(
                    f"pad: paddings {(before, after)} crop more than the {size} cells on axis "
                    f"{len(sizes)} of {list(x.shape)}"
                )
            else:
                sizes.append(before + size + after)
        return (Spec(x.dtype, tuple(sizes)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, pads, fill = operands
        sizes, read, written = [], [], []
        for size, (before, after) in zip(x.shape, pads.tolist(), strict=True):
            first = max(-before, 0)
            count = max(size + min(after, 0) - first, 0)
            sizes.append(before + size + after)
            read.append(slice(first, first + count))
            written.append(slice(first + before, first + before + count))
        result = np.full(sizes, fill, x.dtype)
        result[tuple(written)] = x[tuple(read)]
        return (result,)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        x, pads, fill = node.inputs
        if index == 0:
            return pad(upstream[0], -as_type(pads, SIZE_DTYPE))
        filled = pad(zeros_like(x, bool), pads, constant_values=True)
        return sum_like(where(filled, upstream[0], 0), fill)


def _pairs(pads: Spec, x: Spec) -> list[tuple[int | None, int | None]]:
    entries = integers(pads, 2, "pad: paddings")
    if pads.shape != (len(x.shape), 2):
        raise ShapeError(
            f"pad: paddings has shape {list(pads.shape)}, but tensor {list(x.shape)} needs a "
            f"(before, after) pair for each of its {len(x.shape)} axes"
        )
    return list(zip(entries[::2], entries[1::2], strict=True))


def pad(
    tensor: TensorLike,
    paddings: Tensor | np.ndarray | Sequence[Sequence[Size]],
    mode: str = "constant",
    constant_values: TensorLike = 0,
    name: str | None = None,
) -> Tensor:
    """Adds (before, after) cells to each axis, as `numpy.pad` does. A negative pad crops.

    `mode` is constant, reflect, symmetric, edge or wrap, in any case.
    """
    x, pads = as_tensor(tensor, "pad: tensor"), _as_pads(paddings)
    mode = as_choice(mode, BOUNDARIES, "pad: mode")
    if mode == "constant":
        # False is the zero that every dtype accepts.
        value = False if type(constant_values) is int and not constant_values else constant_values
        x, fill = of_one_dtype("pad", {"tensor": x, "constant_values": value}, leader="tensor")
        return apply(Pad(), [x, pads, fill], name).output()
    padded = x
    for axis, pair in enumerate(_pairs(pads.spec, x.spec)):
        if pair != (0, 0):
            sides = (pads[axis, side] if size is None else size for side, size in enumerate(pair))
            padded = gather(padded, BoundaryIndices(mode).of(extent(x, axis), *sides), axis)
    return identity(x, name) if padded is x else renamed(padded, name)


def _as_pads(paddings: Any) -> Tensor:
    if isinstance(paddings, Tensor):
        return paddings
    if not is_sequence(paddings) or any(not is_sequence(p) or len(p) != 2 for p in paddings):
        raise ShapeError(
            f"pad: paddings must have a (before, after) pair for each axis, unlike {paddings!r}"
        )
    sizes = as_sizes([size for pair in paddings for size in pair], "pad: paddings")
    return reshape(sizes, [len(paddings), 2])
