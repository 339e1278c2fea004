"""Converting whole numbers between dtypes, and packing them in pairs."""

from __future__ import annotations

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine
from tfconv.engines.cpu.operations import strided
from tfconv.engines.cpu.work import Work
from tfconv.engines.views import View

_INT32 = np.dtype(np.int32)


def convert(cells: int, source: np.dtype, target: np.dtype) -> Work:
    """From integers to other integers or to floats."""
    views = [View(0, 0, (0, source.itemsize)), View(1, 0, (0, target.itemsize))]
    return _work(_Convert(source, target, is_paired=False), (1, cells), views)


def pair(rows: int, columns: int, source: np.dtype) -> Work:
    half = columns * source.itemsize
    low, high = (View(0, start, (2 * half, source.itemsize)) for start in (0, half))
    views = [low, high, View(1, 0, (4 * columns, 4))]
    return _work(_Convert(source, _INT32, is_paired=True), (rows, columns), views)


def _work(block: Routine, extents: tuple[int, int], views: list[View]) -> Work:
    box = strided.contiguous_box(extents, (1, 0))
    return Work("generated", [strided.stage(block, (0, 1), extents, box, views, 0.5)], operands=1)


@attrs.frozen(cache_hash=True)
class _Convert(Routine):
    source: np.dtype
    target: np.dtype
    is_paired: bool  # whether a second source gives the high 16 bits

    def emit(
        self, k: Function, starts: Pointer, row_steps: Pointer, _: Pointer, rows: Int, columns: Int
    ) -> None:
        dtypes = [*[self.source] * (1 + self.is_paired), self.target]
        with k.loop(rows) as row:
            *sources, target = (
                (starts[view] + row * row_steps[view]).pointer(dtype)
                for view, dtype in enumerate(dtypes)
            )
            for lanes, cell in k.vectors(columns, (16, 4, 1)):
                low, *high = ((source + cell).load(lanes) for source in sources)
                if high:
                    low = (low.astype(_INT32) & 0xFFFF) | (high[0].astype(_INT32) << 16)
                (target + cell).store(low)
