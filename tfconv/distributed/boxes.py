"""Boxes of cells: a range for each axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfconv.graph.spec import known
from tfconv.graph.tensor import Tensor

Box = tuple[range, ...]


def whole(tensor: Tensor) -> Box:
    return tuple(map(range, known(tensor.spec.shape)))


def sizes(box: Box) -> list[int]:
    return list(map(len, box))


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(min(first.stop, second.stop), start))


def shifted(cells: range, by: int) -> range:
    return range(cells.start + by, cells.stop + by)


def replaced(box: Box, axis: int, cells: range) -> Box:
    return (*box[:axis], cells, *box[axis + 1 :])


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index that takes one box from an array of the other."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def meets(first: Box, second: Box) -> bool:
    return all(map(overlap, first, second))


def merged(boxes: Iterable[Box]) -> list[Box]:
    """Disjoint boxes, one of which holds each of these."""
    kept: list[Box] = []
    for box in boxes:
        joined = box
        while other := next(((each,) for each in kept if meets(each, joined)), None):
            kept.remove(other[0])
            pairs = zip(joined, other[0], strict=True)
            joined = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
        kept.append(joined)
    return kept


def runs(indices: np.ndarray, gap: int = 8) -> list[range]:
    """Ranges that cover these indices, and little else."""
    distinct = np.unique(indices)
    pieces = np.split(distinct, np.flatnonzero(np.diff(distinct) > gap) + 1)
    return [range(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if piece.size]


def grid(edges: Sequence[Sequence[int]]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The boxes between these edges on each axis, with their numbers."""
    per_axis = (enumerate(itertools.starmap(range, itertools.pairwise(each))) for each in edges)
    for place in itertools.product(*per_axis):
        yield tuple(number for number, _ in place), tuple(cells for _, cells in place)
