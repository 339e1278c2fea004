"""Dask's tasks for one result: cutting halos from chunks, and computing tiles."""

from __future__ import annotations

import bisect
import functools
import itertools
import uuid
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from tfconv.distributed import boxes
from tfconv.distributed.boxes import Box
from tfconv.distributed.chunks import edges_for, edges_of
from tfconv.distributed.tiling import Tiling
from tfconv.graph.arrays import as_array
from tfconv.graph.spec import known
from tfconv.graph.tensor import Tensor
from tfconv.ops.convolution import ConvBackpropFilter


def tiled(result: Tensor, arrays: Mapping[Tensor, Any], settings: tuple[str, str]) -> Any:
    """A Dask array with a task for each tile. A filter gradient has one for each tile of dy."""
    tiling, name = Tiling(result, arrays), f"tfconv-{uuid.uuid4().hex}"
    is_sum, shape = isinstance(result.op, ConvBackpropFilter), known(result.spec.shape)
    edges = edges_for(tiling, arrays, result.node.inputs[2] if is_sum else result)
    # One key for the graph, so that it travels to each worker once.
    tasks: dict[Any, Any] = {f"graph-{name}": tiling}

    def task(box: Box) -> tuple[Any, ...]:
        if not all(box):
            return (
                functools.partial(np.zeros, shape if is_sum else boxes.sizes(box), result.dtype),
            )
        operands = []
        for source, cells in tiling.tile(box).reads:
            pieces = _pieces(arrays[source], cells, f"piece-{name}", tasks)
            assemble = functools.partial(_assembled, boxes.sizes(cells), list(pieces.values()))
            operands.append((assemble, *pieces))
        return functools.partial(_compute, box, settings, is_sum), f"graph-{name}", *operands

    places = dict(boxes.grid(edges))
    chunks = [np.diff(each).tolist() for each in edges]
    if is_sum:  # the parts lie one after another on the first axis
        places = {(n, *[0] * len(shape[1:])): box for n, box in enumerate(places.values())}
        chunks = [[shape[0]] * len(places), *([n] for n in shape[1:])]
    for place, box in places.items():
        tasks[name, *place] = task(box)
    graph = HighLevelGraph.from_collections(name, tasks, [arrays[t] for t in tiling.sources])
    array = da.Array(graph, name, tuple(map(tuple, chunks)), dtype=result.dtype)
    return (
        array.reshape(len(places), *shape).sum(0, np.float64).astype(result.dtype)
        if is_sum
        else array
    )


def _pieces(array: Any, box: Box, name: str, tasks: dict[Any, Any]) -> dict[Any, tuple[slice, ...]]:
    """Adds tasks that cut a box's cells from each chunk. Gives their keys, and where each goes."""
    edges = edges_of(array)
    spans = [
        range(bisect.bisect_right(cuts, cells.start) - 1, bisect.bisect_left(cuts, cells.stop))
        for cuts, cells in zip(edges, box, strict=True)
    ]
    pieces = {}
    for place in itertools.product(*spans):
        chunk = tuple(range(cuts[n], cuts[n + 1]) for cuts, n in zip(edges, place, strict=True))
        common, key = tuple(map(boxes.overlap, chunk, box)), (array.name, *place)
        if common != chunk:
            cut = functools.partial(_copied, boxes.within(common, chunk))
            tasks[key := (name, len(tasks))] = (cut, (array.name, *place))
        pieces[key] = boxes.within(common, box)
    return pieces


def _copied(index: tuple[slice, ...], chunk: np.ndarray) -> np.ndarray:
    """A view would keep the whole chunk in memory."""
    return as_array(chunk, "a chunk")[index].copy()


def _assembled(
    shape: list[int], places: list[tuple[slice, ...]], *pieces: np.ndarray
) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    array = np.empty(shape, pieces[0].dtype)
    for place, piece in zip(places, pieces, strict=True):
        array[place] = as_array(piece, "a chunk")
    return array


def _compute(
    box: Box, settings: tuple[str, str], is_part: bool, tiling: Tiling, *arrays: np.ndarray
) -> np.ndarray:
    return tiling.compute(box, settings, *arrays, is_part=is_part)
