"""One tile of a result as a graph of its own, on just the cells that it depends on."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

import tfconv as tc
from tfconv.distributed.boxes import Box, merged, sizes, whole, within
from tfconv.distributed.regions import Local, Rule, rule_for
from tfconv.engines.forking import cached_property
from tfconv.graph.tensor import Tensor, ordered
from tfconv.ops.sources import Constant


class Tile(NamedTuple):
    reads: list[tuple[Tensor, Box]]  # of the sources
    steps: list[tuple[Tensor, Local]]  # each after those that it reads


class Tiling:
    """A graph at known sizes, from the tensors that Dask holds to one result."""

    def __init__(self, result: Tensor, sources: Collection[Tensor]) -> None:
        self.result = result
        nodes = ordered([result.node], cut=sources)
        self.tensors = [tensor for node in nodes for tensor in node.outputs]
        read = {operand for node in nodes for operand in node.inputs}
        self.sources = [source for source in sources if source in read]

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiling, (self.result, self.sources)

    @cached_property
    def rules(self) -> dict[Tensor, Rule]:
        streamed = set(self.sources)
        for tensor in self.tensors:
            if not streamed.isdisjoint(tensor.node.inputs):
                streamed.add(tensor)

        def values(tensor: Tensor) -> np.ndarray | None:
            return None if tensor in streamed else tc.Session("numpy").run(tensor)

        return {t: rule_for(t, values) for t in self.tensors if type(t.op) is not Constant}

    def tile(self, box: Box) -> Tile:
        """Boxes that overlap are computed as one, so that shared layers run once."""
        wanted: dict[Tensor, list[Box]] = collections.defaultdict(list, {self.result: [box]})
        steps = []
        for tensor, rule in reversed(self.rules.items()):
            for local in map(rule.local, merged(wanted.pop(tensor, ()))):
                steps.append((tensor, local))
                for operand, cells in local.reads:
                    if all(cells):
                        wanted[operand].append(cells)
        reads = [(source, cells) for source in self.sources for cells in merged(wanted[source])]
        return Tile(reads, steps[::-1])

    def compute(
        self, box: Box, settings: tuple[str, str], *arrays: np.ndarray, is_part: bool = False
    ) -> np.ndarray:
        """From an array for each of the tile's reads. A part of a sum is not cropped to its box."""
        (reads, steps), feeds = self.tile(box), {}
        tiles: dict[Tensor, list[tuple[Box, Tensor]]] = collections.defaultdict(list)
        for (source, cells), array in zip(reads, arrays, strict=True):
            feeds[fed := tc.placeholder(source.dtype, sizes(cells))] = array
            tiles[source].append((cells, fed))
        for tensor, local in steps:
            operands = [_cut(tiles, *read) for read in local.reads]
            tiles[tensor].append((local.box, local.build(*operands)))
        result = _cut(tiles, self.result, whole(self.result) if is_part else box)
        computed: np.ndarray = _session(*settings).run(result, feeds)
        return computed


def _cut(tiles: Mapping[Tensor, list[tuple[Box, Tensor]]], tensor: Tensor, box: Box) -> Tensor:
    if not all(box):
        return tc.constant(np.zeros(sizes(box), tensor.dtype))
    held = [(whole(tensor), tensor)] if type(tensor.op) is Constant else tiles[tensor]
    return next(
        tile if outer == box else tile[within(box, outer)]
        for outer, tile in held
        if all(a.start >= b.start and a.stop <= b.stop for a, b in zip(box, outer, strict=True))
    )


@functools.cache
def _session(engine: str, algorithm: str) -> tc.Session:
    """Dask already runs a task on each core."""
    return tc.Session(engine, threads=1, algorithm=algorithm)
