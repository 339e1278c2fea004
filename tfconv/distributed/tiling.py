"""One tile of some results, computed from just the cells that it depends on."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfconv.distributed.boxes import Box, as_index, holds, merged, relative, sizes, whole
from tfconv.distributed.fixed import computed_for, fixed_value, is_fixed
from tfconv.distributed.recipes import Blank, Crop, Operand, Recipe, Step
from tfconv.distributed.regions import rule_for
from tfconv.distributed.rules import Local, Rule
from tfconv.engines.forking import cached_property
from tfconv.graph.cache import BoundedCache
from tfconv.graph.tensor import Tensor

# Enough for the corners, edges, faces and inside of a volume in regular chunks.
_FUNCTIONS = 128

# For each result, its box, or for a sum, that of its terms. With None, the tile has none of it.
Boxes = Sequence[Box | None]


class Tile(NamedTuple):
    reads: list[tuple[Tensor, Box]]  # of the sources
    steps: list[tuple[Tensor, Local]]  # each after those that it reads
    results: list[tuple[Tensor, Box]]


class Tiling:
    """A graph at known sizes, from the tensors that Dask holds to some results.

    Of the results that are among `sums`, a tile gives one part.
    """

    def __init__(
        self, results: Sequence[Tensor], sources: Collection[Tensor], sums: Collection[Tensor],
        engine: str, algorithm: str,
    ) -> None:  # fmt: skip
        self.results = list(results)
        self._computed = computed_for(results, sources)
        read = {*results, *(operand for t in self._computed for operand in t.node.inputs)}
        self.sources = [source for source in sources if source in read]
        self._sums = [result for result in results if result in sums]
        self._settings = engine, algorithm
        self._functions = BoundedCache[Recipe, Callable[..., list[np.ndarray]]](_FUNCTIONS)
        self._fixed_value = functools.cache(fixed_value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiling, (self.results, self.sources, self._sums, *self._settings)

    def tile(self, boxes: Boxes) -> Tile:
        """Boxes that overlap are computed as one, so that shared layers run once."""
        wanted: dict[Tensor, list[Box]] = collections.defaultdict(list)
        steps, results = [], []

        def add(tensor: Tensor, local: Local) -> None:
            steps.append((tensor, local))
            for operand, cells in local.reads:
                if all(cells):
                    wanted[operand].append(cells)

        for result, box in zip(self.results, boxes, strict=True):
            if box is None:
                continue
            if result in self._sums and (total := self._rules[result].sum):
                add(result, part := total.part(box))
                results.append((result, part.box))
            else:
                wanted[result] += [box] if all(box) else []
                results.append((result, box))
        for tensor, rule in reversed(self._rules.items()):
            for local in _covering(rule, wanted.pop(tensor, ())):
                add(tensor, local)
        reads = [(source, cells) for source in self.sources for cells in merged(wanted[source])]
        return Tile(reads, steps[::-1], results)

    def compute(self, boxes: Boxes, *arrays: np.ndarray) -> list[np.ndarray]:
        """From an array for each of the tile's reads, one for each of its results."""
        tile = self.tile(boxes)
        pieces = _pieces_of_fixed(tile)
        recipe = _recipe(tile, [*tile.reads, *pieces])
        if (function := self._functions.get(recipe)) is None:
            function = self._functions.put(recipe, recipe.compile(*self._settings))
        return function(*arrays, *(self._fixed_value(t)[as_index(box)] for t, box in pieces))

    @cached_property
    def _rules(self) -> dict[Tensor, Rule]:
        return {tensor: rule_for(tensor) for tensor in self._computed}


def _covering(rule: Rule, wanted: Sequence[Box]) -> list[Local]:
    found = list(map(rule.local, merged(wanted)))
    # An op may give more than is wanted, such as all of its channels, and then boxes meet anew.
    if len(found) > 1 and len(boxes := merged(local.box for local in found)) < len(found):
        return list(map(rule.local, boxes))
    return found


def _pieces_of_fixed(tile: Tile) -> list[tuple[Tensor, Box]]:
    """They differ from tile to tile, so they are passed like the sources."""
    reads = [*tile.results, *(read for _, local in tile.steps for read in local.reads)]
    return [(t, box) for t, box in reads if is_fixed(t) and all(box) and box != whole(t)]


def _recipe(tile: Tile, arguments: Sequence[tuple[Tensor, Box]]) -> Recipe:
    slots: dict[Tensor, list[tuple[int, Box]]] = collections.defaultdict(list)

    def operand(tensor: Tensor, box: Box) -> Operand:
        if not all(box):
            return Blank(tensor.dtype, sizes(box))
        for slot, outer in slots[tensor]:
            if outer == box:
                return Crop(slot, None)
            if holds(outer, box):
                return Crop(slot, relative(box, outer))
        assert is_fixed(tensor)
        return tensor

    for slot, (tensor, box) in enumerate(arguments):
        slots[tensor].append((slot, box))
    steps = []
    for slot, (tensor, local) in enumerate(tile.steps, len(arguments)):
        operands = tuple(operand(*read) for read in local.reads)
        steps.append(Step(tensor, local.build, local.settings, operands))
        slots[tensor].append((slot, local.box))
    blanks = tuple(Blank(tensor.dtype, sizes(box)) for tensor, box in arguments)
    return Recipe(blanks, tuple(steps), tuple(operand(*result) for result in tile.results))
