"""Index tables as ordinary arithmetic, for exports in which an extent is unknown."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tfconv.graph.tensor import Tensor
from tfconv.interop.sampling import ROUNDINGS, clamped, scaled_extent, source_positions
from tfconv.interop.windows import window_pads
from tfconv.ops.arithmetic import clip, floor, maximum
from tfconv.ops.array import SIZE_DTYPE, cast
from tfconv.ops.elementwise import where
from tfconv.ops.shaping import as_sizes
from tfconv.ops.tables import BoundaryIndices, Range, ResizeTable, Table, WindowPads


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
    extent = sizes[0]
    count = sizes[1] if table.scale is None else scaled_extent(extent, table.scale)
    positions = clamped(source_positions(table.coordinates, extent, count, table.scale), extent)
    if table.rounding is None:
        return positions - floor(positions)
    return cast(ROUNDINGS[table.rounding](positions), SIZE_DTYPE)


_SPELLINGS: dict[type[Table], Callable[..., Tensor]] = {
    BoundaryIndices: _boundary,
    ResizeTable: _resize,
    WindowPads: _window_pads,
}
