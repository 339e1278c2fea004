"""Shape arithmetic: how shape rules carry the values of small arrays, some of them unknown."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfconv.graph.errors import DTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec

_MOST_CELLS = 2**59


def moved(data: Sequence[Spec], result: Spec, move: Callable[..., np.ndarray]) -> Spec:
    """`result` with its values, for an op that only rearranges the entries of `data`."""
    if not _foldable(data, result):
        return result
    return result.holding(np.asarray(move(*(spec.entries() for spec in data))))


def computed(op: Op, operands: Sequence[Spec], result: Spec) -> Spec:
    """`result` with its values, for an op that works cell by cell."""
    if any(spec.values is None for spec in operands) or not _foldable(operands, result):
        return result
    unknown = np.zeros((), bool)
    arrays = []
    for spec in operands:
        entries = spec.entries()
        missing = np.reshape([entry is None for entry in entries.flat], entries.shape).astype(bool)
        arrays.append(np.where(missing, 1, entries).astype(spec.dtype))
        unknown = unknown | missing
    return result.holding(np.where(unknown, np.array(None), op.evaluate(*arrays)[0]))


def _foldable(operands: Sequence[Spec], result: Spec) -> bool:
    return any(spec.values is not None for spec in operands) and all(
        spec.may_hold_values for spec in (result, *operands)
    )


def integers(spec: Spec, rank: int, what: str) -> Shape:
    """The entries of an operand that a shape rule reads, in row-major order."""
    if spec.dtype.kind not in "iu":
        raise DTypeError(f"{what} must be integers, not {spec.dtype}")
    if len(spec.shape) != rank or not spec.may_hold_values:
        raise ShapeError(
            f"{what} has shape {list(spec.shape)}, but must have rank {rank} and a known number "
            "of entries, at most 64"
        )
    return tuple(spec.entries().ravel()) if spec.values is None else spec.values


def sizes_of(spec: Spec, what: str) -> Shape:
    """The shape that a sizes operand describes."""
    sizes = integers(spec, 1, what)
    if any(size is not None and size < 0 for size in sizes):
        raise ShapeError(
            f"{what} {list(sizes)} has a negative size; "
            "tc.shape(x) gives the sizes of a tensor with unknown extents"
        )
    if math.prod(size or 1 for size in sizes) >= _MOST_CELLS:  # NumPy's limit, even if it is empty
        raise ShapeError(f"{what} {list(sizes)} is too large for any array")
    return sizes
