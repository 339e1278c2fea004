"""Copying cells between strided views, which is all that the ops that rearrange arrays do."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.operations import strided
from tfconv.engines.cpu.pool import array
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.views import View, coalesced

ITEMSIZES = (1, 2, 4, 8)
_ZEROS_PER_TASK = 1 << 17


def move(shape: Sequence[int], itemsize: int, source: View, target: View) -> Stage:
    extents, views = coalesced(shape, [source, target])
    order = list(range(len(extents)))[::-1]
    # A transposition goes by blocks of the axes along which its two sides are contiguous.
    contiguous = [axis for axis in order if views[0].steps[axis] == itemsize]
    rows = contiguous[0] if contiguous and contiguous[0] != order[0] else order[1]
    box = strided.contiguous_box(extents, order)
    if rows in contiguous and box[rows] < min(extents[rows], 64):
        limited = [*extents[:-1], min(extents[-1], 256)]
        box = strided.contiguous_box(
            limited, [order[0], rows, *(a for a in order[1:] if a != rows)]
        )
    bits = np.dtype(f"i{itemsize}")
    return strided.stage(_Move(Copy(bits, bits)), (rows, -1), extents, box, views, 0.5)


@attrs.frozen(cache_hash=True)
class _Move(Routine):
    copy: Copy

    def emit(
        self, k: Function, starts: Pointer, row_steps: Pointer, column_steps: Pointer,
        rows: Int, columns: Int,
    ) -> None:  # fmt: skip
        shift = self.copy.source.itemsize.bit_length() - 1
        by_row, by_column = (
            [steps[view] >> shift for view in (0, 1)] for steps in (row_steps, column_steps)
        )
        k.call(self.copy, starts[0], starts[1], rows, *by_row, columns, *by_column)


def zeros(number: int, size: int) -> Stage:
    """Clear the first `size` bytes of an array."""
    routine = _Zeros(Clear(np.dtype(np.int8)))
    return Stage(
        routine, Table.of([size]), (array(number),), -(-size // _ZEROS_PER_TASK), size / 16
    )


@attrs.frozen(cache_hash=True)
class _Zeros(Routine):
    clear: Clear

    hot = False

    def emit(self, k: Function, size: Pointer, task: Int, _: Pointer, target: Pointer) -> None:
        start = task * _ZEROS_PER_TASK
        self.clear.call(k, target.at_byte(start), (size[0] - start).min(_ZEROS_PER_TASK))
