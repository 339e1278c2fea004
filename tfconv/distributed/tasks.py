"""Dask's arrays for some results: a task for each tile, and tree sums."""

from __future__ import annotations

import collections
import functools
import operator
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from tfconv.distributed.boxes import Box, grid
from tfconv.distributed.chunks import Chunking, Edges
from tfconv.distributed.halos import Reader
from tfconv.distributed.tiling import Boxes, Tiling
from tfconv.graph.dtypes import accumulator_dtype
from tfconv.graph.tensor import Tensor
from tfconv.ops.array import widened

_Place = tuple[int, ...]


def tile_edges(result: Tensor, chunking: Chunking) -> Edges:
    return chunking.sums[result][1] if result in chunking.sums else chunking.edges(result)


def tiled(tiling: Tiling, arrays: Mapping[Tensor, Any], chunking: Chunking) -> list[Any]:
    """A Dask array for each result. Tiles at the same place on the split axes share a task."""
    token = uuid.uuid4().hex
    name, graph_key = f"tfconv-tile-{token}", f"tfconv-graph-{token}"
    tiles: dict[_Place, list[Box | None]]
    tiles = collections.defaultdict(lambda: [None] * len(tiling.results))
    takers: list[dict[_Place, Any]] = []
    for number, result in enumerate(tiling.results):
        edges = tile_edges(result, chunking)
        takers.append({})
        for place, box in grid(edges):
            shared = (0, *(n for n, each in zip(place, edges, strict=True) if len(each) > 2))
            position = len(tiling.results) - tiles[shared].count(None)
            takers[-1][place] = operator.getitem, (name, *shared), position
            tiles[shared][number] = box

    # One key for the graph, so that it travels to each worker once.
    tasks: dict[Any, Any] = {graph_key: tiling}
    readers = {t: Reader(arrays[t], f"tfconv-halo-{token}", tasks) for t in tiling.sources}
    for shared, boxes in tiles.items():
        operands = [readers[source].task(cells) for source, cells in tiling.tile(boxes).reads]
        tasks[name, *shared] = functools.partial(_compute, boxes), graph_key, *operands
    graph = HighLevelGraph.from_collections(name, tasks, [arrays[t] for t in tiling.sources])

    results = []
    for result, by_place in zip(tiling.results, takers, strict=True):
        chunks = [tuple(np.diff(each).tolist()) for each in chunking.edges(result)]
        if result in chunking.sums:
            parts = _stacked(by_place, chunking.sums[result][0].kept, result.ndim)
            count = 1 + max(place[0] for place in parts)
            array = _array(graph, name, parts, [(1,) * count, *chunks], widened(result).dtype)
            results.append(array.sum(0, accumulator_dtype(array.dtype)).astype(result.dtype))
        else:
            results.append(_array(graph, name, by_place, chunks, result.dtype))
    return results


def _stacked(
    parts: Mapping[_Place, Any], kept: Sequence[int | None], ndim: int
) -> dict[_Place, Any]:
    """The parts that add up to each chunk of a sum, one after another on a new first axis."""
    counts, stacked = collections.Counter[_Place](), {}
    for of_terms, task in parts.items():
        numbers = dict(zip(kept, of_terms, strict=True))
        place = tuple(numbers.get(axis, 0) for axis in range(ndim))
        stacked[counts[place], *place] = operator.getitem, task, None
        counts[place] += 1
    return stacked


def _array(
    graph: Any, tiles: str, by_place: Mapping[_Place, Any], chunks: Sequence[Any], dtype: np.dtype
) -> Any:
    name = f"tfconv-{uuid.uuid4().hex}"
    layer = {(name, *place): task for place, task in by_place.items()}
    whole = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {tiles}})
    return da.Array(whole, name, tuple(chunks), dtype=dtype)


def _compute(boxes: Boxes, tiling: Tiling, *arrays: np.ndarray) -> list[np.ndarray]:
    return tiling.compute(boxes, *arrays)
