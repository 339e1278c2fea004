"""Keeping a transform's rounding from turning a sum of non-negative products negative."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Bool, Function, Index, Int, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.routines.transform import Place


@attrs.frozen(cache_hash=True)
class Signs(Routine):
    """Looks for a negative cell in some tiles, or given floors, raises such cells to them."""

    rank: int
    dtype: np.dtype
    lanes: int

    def any_negative(
        self, k: Function, place: Place, shape: Sequence[Index], offsets: Pointer, count: Index,
        channels: Int,
    ) -> Bool:  # fmt: skip
        """`offsets` has a tile's in every other entry."""
        axes = k.table([*shape, *place.steps])
        return k.call(self, place.start, axes, offsets, count, channels, 0) > 0

    def raise_to(
        self, k: Function, place: Place, shape: Sequence[Index], offset: Pointer, channels: Int,
        floors: Pointer,
    ) -> None:  # fmt: skip
        """For one tile, with a floor for each channel."""
        axes = k.table([*shape, *place.steps])
        k.call(self, place.start, axes, offset, 1, channels, floors.address())

    def emit(
        self, k: Function, start: Pointer, axes: Pointer, offsets: Pointer, count: Int,
        channels: Int, floors: Int,
    ) -> None:  # fmt: skip
        shape, steps = ([axes[i * self.rank + axis] for axis in range(self.rank)] for i in (0, 1))
        with (
            k.loops([count, *shape]) as (tile, *index),
            k.loop(channels, step=self.lanes) as channel,
        ):
            cells = start.of(self.dtype) + (offsets[2 * tile] + dot(index, steps) + channel)
            vector = cells.load(self.lanes)
            with k.when((vector < 0).any()):
                with k.when(floors.equals(0)):
                    k.leave(1)
                cells.store(vector.max((floors.pointer(self.dtype) + channel).load(self.lanes)))
