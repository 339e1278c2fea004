"""Index tables as ordinary arithmetic, for exports in which an extent is unknown."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tfconv.graph.tensor import Tensor
from tfconv.interop.sizes import window_pads
from tfconv.ops.arithmetic import ceil, clip, floor, maximum, minimum
from tfconv.ops.array import SIZE_DTYPE, cast
from tfconv.ops.elementwise import where
from tfconv.ops.shaping import as_sizes
from tfconv.ops.tables import BoundaryIndices, Range, ResizeTable, Table, WindowPads

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_ceil": lambda positions: floor(positions + 0.5),
    "round_prefer_floor": lambda positions: ceil(positions - 0.5),
    "floor": floor,
    "ceil": ceil,
}


def spelled_out(table: Table, sizes: Sequence[Tensor]) -> Tensor:
    """A table's entries from its 0-d int64 sizes, with no table among the ops but `Range`."""
    return _SPELLINGS[type(table)](table, *sizes)


def _window_pads(table: WindowPads, extent: Tensor, taps: Tensor) -> Tensor:
    pads = window_pads(extent, taps, table.stride, table.dilation, table.padding)
    return as_sizes(pads, table.kind)


def _boundary(table: BoundaryIndices, extent: Tensor, before: Tensor, after: Tensor) -> Tensor:
    cells = Range().of(before + extent + after) - before
    if table.mode == "edge":
        return clip(cells, 0, extent - 1)
    if table.mode == "wrap":
        return cells % maximum(extent, 1)
    repeats_edge = int(table.mode == "symmetric")
    period = maximum(2 * (extent - 1 + repeats_edge), 1)
    cells %= period
    return where(cells < extent, cells, period - repeats_edge - cells)


def _resize(table: ResizeTable, *sizes: Tensor) -> Tensor:
    extent = cast(sizes[0], np.float64)
    count = cast(sizes[1], np.float64) if table.scale is None else floor(extent * table.scale)
    cells = cast(Range().of(cast(count, SIZE_DTYPE)), np.float64)
    old, new = (extent, maximum(count, 1)) if table.scale is None else (1, table.scale)
    match table.coordinates:
        case "align_corners":
            positions = cells * (extent - 1) / maximum(count - 1, 1)
        case "asymmetric":
            positions = cells * old / new
        case "tf_half_pixel_for_nn":
            positions = (cells + 0.5) * old / new
        case "pytorch_half_pixel":
            positions = ((cells + 0.5) * old / new - 0.5) * minimum(count - 1, 1)
        case _:
            positions = (cells + 0.5) * old / new - 0.5
    positions = clip(positions, 0, extent - 1)
    if table.rounding is None:
        return positions - floor(positions)
    return cast(_ROUNDINGS[table.rounding](positions), SIZE_DTYPE)


_SPELLINGS: dict[type[Table], Callable[..., Tensor]] = {
    BoundaryIndices: _boundary,
    ResizeTable: _resize,
    WindowPads: _window_pads,
}
