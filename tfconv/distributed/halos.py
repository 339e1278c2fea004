"""Dask's tasks that bring a box of an array together from its chunks."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfconv.distributed.boxes import Box, overlap, sizes
from tfconv.distributed.chunks import edges_of
from tfconv.graph.arrays import as_array

_Index = tuple[slice, ...]


class _Share(NamedTuple):
    """What one chunk gives to a box, on one axis."""

    number: int
    in_chunk: slice
    in_box: slice
    is_whole: bool


class Reader:
    """Halos are cut by tasks of their own, so that only they travel and wait for their tile."""

    def __init__(self, array: Any, name: str, tasks: dict[Any, Any]) -> None:
        self._array_name, self._edges = array.name, edges_of(array)
        self._name, self._tasks = name, tasks
        # Tiles lie on a grid, so each range comes up many times.
        self._shares = functools.cache(self._shares_of)

    def task(self, box: Box) -> tuple[Any, ...]:
        """One that gives the box's cells. Those that it depends on are added."""
        keys, places = [], []
        for shares in itertools.product(*map(self._shares, range(len(box)), box)):
            key = (self._array_name, *[share.number for share in shares])
            if not all(share.is_whole for share in shares):
                cut = functools.partial(_copied, tuple(share.in_chunk for share in shares))
                piece = (self._name, len(self._tasks))
                self._tasks[piece], key = (cut, key), piece
            keys.append(key)
            places.append(tuple(share.in_box for share in shares))
        return functools.partial(_assembled, sizes(box), places), *keys

    def _shares_of(self, axis: int, cells: range) -> list[_Share]:
        edges, shares = self._edges[axis], []
        first = bisect.bisect_right(edges, cells.start) - 1
        for number in range(first, bisect.bisect_left(edges, cells.stop)):
            chunk = range(edges[number], edges[number + 1])
            if common := overlap(chunk, cells):
                in_chunk, in_box = (
                    slice(common.start - outer.start, common.stop - outer.start)
                    for outer in (chunk, cells)
                )
                shares.append(_Share(number, in_chunk, in_box, common == chunk))
        return shares


def _copied(index: _Index, chunk: np.ndarray) -> np.ndarray:
    """A view would keep the whole chunk in memory."""
    return as_array(chunk, "evaluate: a chunk")[index].copy()


def _assembled(shape: Sequence[int], places: Sequence[_Index], *chunks: np.ndarray) -> np.ndarray:
    pieces = [as_array(chunk, "evaluate: a chunk") for chunk in chunks]
    if len(pieces) == 1:
        return pieces[0]
    array = np.empty(shape, np.result_type(*{piece.dtype for piece in pieces}))
    for place, piece in zip(places, pieces, strict=True):
        array[place] = piece
    return array
