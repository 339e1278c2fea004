"""Boxes of cells: a range for each axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfconv.graph.spec import known
from tfconv.graph.tensor import Tensor

Box = tuple[range, ...]
Margins = tuple[tuple[int, int], ...]


def whole(tensor: Tensor) -> Box:
    return tuple(map(range, known(tensor.spec.shape)))


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(min(first.stop, second.stop), start))


def shifted(cells: range, by: int) -> range:
    return range(cells.start + by, cells.stop + by)


def margins(have: range, wanted: range) -> tuple[int, int]:
    """The pads that turn one range into the other. A negative one crops."""
    return (have.start - wanted.start, wanted.stop - have.stop) if have else (len(wanted), 0)


def replaced(box: Box, axis: int, cells: range) -> Box:
    return (*box[:axis], cells, *box[axis + 1 :])


def relative(inner: Box, outer: Box) -> Box:
    """One box, counted from the first cell of the other."""
    return tuple(shifted(a, -b.start) for a, b in zip(inner, outer, strict=True))


def as_index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(cells.start, cells.stop) for cells in box)


def holds(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def meets(first: Box, second: Box) -> bool:
    return all(map(overlap, first, second))


def merged(boxes: Iterable[Box]) -> list[Box]:
    """Disjoint boxes, one of which holds each of these."""
    kept: list[Box] = []
    for box in boxes:
        joined = box
        while met := [each for each in kept if meets(each, joined)]:
            kept.remove(met[0])
            pairs = zip(joined, met[0], strict=True)
            joined = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
        kept.append(joined)
    return kept


def runs(indices: np.ndarray, gap: int = 8) -> list[range]:
    """Ranges that cover these indices. Neighbours at most `gap` apart lie in one."""
    if not indices.size:
        return []
    ascending = np.sort(indices, kind="stable")  # linear where they are nearly in order
    breaks = np.flatnonzero(ascending[1:] - ascending[:-1] > gap).tolist()
    ends = zip([0, *(n + 1 for n in breaks)], [*breaks, -1], strict=True)
    return [range(int(ascending[first]), int(ascending[last]) + 1) for first, last in ends]


def grid(edges: Sequence[Sequence[int]]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The boxes between these edges on each axis, with their numbers."""
    per_axis = (enumerate(itertools.starmap(range, itertools.pairwise(each))) for each in edges)
    for place in itertools.product(*per_axis):
        yield tuple(number for number, _ in place), tuple(cells for _, cells in place)
