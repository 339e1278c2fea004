"""The indices of a gather, looked up a tile at a time in either direction."""

from __future__ import annotations

import abc
from typing import NamedTuple

import numpy as np

from tfconv.distributed.boxes import overlap, runs, shifted
from tfconv.distributed.fixed import value_without_feeds
from tfconv.engines.forking import cached_property
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Tensor
from tfconv.ops.gather import checked_indices
from tfconv.ops.tables import BoundaryIndices


class Lookup(NamedTuple):
    """What one range of a result reads on the indexed axis."""

    pieces: list[range]
    # The tile's own int64 indices once the pieces are joined, or None if joining is all it takes.
    indices: bytes | None = None


class Indices(abc.ABC):
    """A gather puts the cell `indices[place]` at each place, and a scatter adds it back."""

    def gather(self, places: range) -> Lookup:
        chosen = self._at(places)
        pieces = runs(chosen)
        held = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        return _lookup(pieces, np.searchsorted(held, chosen), len(held))

    def scatter(self, cells: range) -> Lookup:
        pieces = runs(self._places_of(cells), gap=1) or [range(0)]
        targets = np.concatenate(list(map(self._at, pieces))) - cells.start
        return _lookup(pieces, targets, len(cells))

    @abc.abstractmethod
    def _at(self, places: range) -> np.ndarray: ...

    @abc.abstractmethod
    def _places_of(self, cells: range) -> np.ndarray: ...


def _lookup(pieces: list[range], indices: np.ndarray, extent: int) -> Lookup:
    if np.array_equal(indices, np.arange(extent)):
        return Lookup(pieces)
    return Lookup(pieces, indices.astype(np.int64).tobytes())


class Listed(Indices):
    def __init__(self, indices: np.ndarray) -> None:
        self._indices = indices

    def _at(self, places: range) -> np.ndarray:
        return self._indices[places.start : places.stop]

    def _places_of(self, cells: range) -> np.ndarray:
        order, ascending = self._sorted
        start, stop = np.searchsorted(ascending, [cells.start, cells.stop])
        return order[start:stop]

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._indices, kind="stable")
        return order, self._indices[order]


class Boundary(Indices):
    """It lists indices only near the edges: a signal's whole table would outweigh the signal."""

    def __init__(self, op: BoundaryIndices, extent: int, before: int, after: int) -> None:
        self._op, self._extent, self._before = op, extent, before
        self._places = range(before + extent + after)
        sides = range(before), range(before + extent, len(self._places))
        margins = [overlap(side, self._places) for side in sides]
        self._margin_places = np.array([*margins[0], *margins[1]], np.int64)
        self._margin_cells = np.concatenate(list(map(self._at, margins)))

    def gather(self, places: range) -> Lookup:
        cells = shifted(places, -self._before)
        is_inside = cells.start >= 0 and cells.stop <= self._extent
        return Lookup([cells]) if is_inside else super().gather(places)

    def scatter(self, cells: range) -> Lookup:
        own = shifted(cells, self._before)
        is_alone = overlap(own, self._places) == own and not self._repeats(cells).size
        return Lookup([own]) if is_alone else super().scatter(cells)

    def _at(self, places: range) -> np.ndarray:
        cells = shifted(places, -self._before)
        return self._op.entries([self._extent, -cells.start, cells.stop - self._extent])

    def _places_of(self, cells: range) -> np.ndarray:
        own = overlap(shifted(cells, self._before), self._places)
        return np.concatenate([np.arange(own.start, own.stop), self._repeats(cells)])

    def _repeats(self, cells: range) -> np.ndarray:
        is_among = (self._margin_cells >= cells.start) & (self._margin_cells < cells.stop)
        places: np.ndarray = self._margin_places[is_among]
        return places


def indices_of(tensor: Tensor, extent: int, axis: int) -> Indices | None:
    """None unless they are a vector that does not depend on a Dask array."""
    if type(op := tensor.op) is BoundaryIndices:
        sizes = tensor.node.inputs[0].spec.values
        return Boundary(op, *sizes) if is_known(sizes) else None
    if tensor.ndim != 1 or (values := value_without_feeds(tensor)) is None:
        return None
    return Listed(checked_indices(values, extent, axis))
