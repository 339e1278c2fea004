"""What Winograd's forward pass and filter gradient share: tiles, their choice and their cost."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation, Span
from tfconv.engines.cpu.algorithms import toom_cook
from tfconv.engines.cpu.algorithms.base import Algorithm
from tfconv.engines.cpu.algorithms.guard import tolerated_gain
from tfconv.engines.cpu.algorithms.signs import Signs
from tfconv.engines.cpu.algorithms.toom_cook import Scheme
from tfconv.engines.cpu.boxes import round_up
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.patch import Patch, Spread
from tfconv.engines.cpu.routines.product import product_for
from tfconv.engines.cpu.routines.transform import Transform, linear_program
from tfconv.engines.forking import cached_property

# Trained filters and real activations make the guard's test this many times stricter than random
# weights on flat data do. A tiling without this margin would send too many tiles the direct way.
_HEADROOM = 2.2
# In float32 this keeps the relative error on normal random data under 4e-6.
_MOST_TYPICAL_GAIN = {4: 22.0, 8: 90.0}
_MOST_POINTS = 512
_MOST_PATCH_BYTES = 4 << 20
_CANDIDATES = 3
T = TypeVar("T")


@attrs.frozen(slots=False, cache_hash=True)
class Tiling:
    """A scheme for each axis."""

    schemes: tuple[Scheme, ...]

    @cached_property
    def points(self) -> int:
        return math.prod(scheme.products for scheme in self.schemes)

    @cached_property
    def cycles(self) -> dict[str, float]:
        """Of each transform, for one tile and one vector of channels."""
        return {name: self._cycles(name) for name in ("A", "B", "G", "A.T", "G.T")}

    def _cycles(self, name: str) -> float:
        matrices = [s.matrix(name) for s in self.along(self.schemes)]
        shape, cycles = [len(matrix[0]) for matrix in matrices], 8.0
        for axis, matrix in enumerate(matrices):
            lines, shape[axis] = math.prod(shape) // shape[axis], len(matrix)
            moves = len(matrix) + len(matrix[0])
            cycles += lines * (linear_program(matrix).operations / 2.5 + 0.7 * moves + 1)
        # Each point lies in a line of its own, and many points overflow the level-1 cache.
        return cycles + self.points * (0.6 if self.points <= 100 else 1.2)

    def transform(self, name: str, dtype: np.dtype, lanes: int) -> Transform:
        """It has the axes that have taps. `along` picks their steps from those of all."""
        matrices = tuple(s.matrix(name) for s in self.along(self.schemes))
        return Transform(dtype, lanes, matrices)

    def along(self, per_axis: Sequence[T]) -> list[T]:
        return [item for item, s in zip(per_axis, self.schemes, strict=True) if s.taps > 1]

    def __str__(self) -> str:
        spatial = self.schemes[1:]
        tile, taps = ("x".join(str(getattr(s, size)) for s in spatial) for size in ("tile", "taps"))
        return f"F({tile}, {taps})"


def _tiles(count: int, axis: Span, scheme: Scheme) -> int:
    """A dilated axis interleaves the tiles of its phases."""
    groups, rest = divmod(count, scheme.tile * axis.dilation)
    return groups * axis.dilation + min(rest, axis.dilation)


def promising(correlation: Correlation, *, cold_filter: bool = False) -> Iterator[Tiling]:
    """The few accurate enough tilings with the least arithmetic, by a rough count."""
    c = correlation
    if c.taps == 1 or len(c.axes) > 5 or any(a.stride > 1 and a.dilation > 1 for a in c.axes):
        return
    if c.inputs * c.outputs < 16:
        return
    # The smallest patch holds a tile of every phase of the dilation.
    least = math.prod([(a.taps + 3 * (a.taps > 1)) * a.dilation for a in c.axes])
    if least * c.inputs * c.compute.itemsize > _MOST_PATCH_BYTES:
        return
    shape = tuple((axis.taps, axis.stride) for axis in c.axes)
    tiles = [
        {s.tile: _tiles(a.positions, a, s) for s in toom_cook.schemes(a.taps, a.stride)}
        for a in c.axes
    ]

    def arithmetic(option: tuple[Tiling, int, tuple[int, ...]]) -> float:
        _, points, sizes = option
        count = math.prod([table[size] for table, size in zip(tiles, sizes, strict=True)])
        # Reading a transformed filter costs as much as using it for this many tiles.
        reading = 24 if cold_filter else 3
        return max(count + 3, reading) * points

    most_gain = tolerated_gain(c.compute, c.inputs, c.axes) / _HEADROOM
    options = sorted(_accurate(shape, c.compute, most_gain), key=arithmetic)
    yield from (tiling for tiling, _, _ in options[:_CANDIDATES])


@functools.lru_cache(maxsize=256)
def _accurate(
    shape: tuple[tuple[int, int], ...], dtype: np.dtype, most_gain: float
) -> list[tuple[Tiling, int, tuple[int, ...]]]:
    """For each size of tile, the accurate enough tiling with the fewest points."""
    best: dict[tuple[int, ...], Tiling] = {}
    partial = [Tiling(())]
    for taps, stride in shape:
        grown = (Tiling((*t.schemes, s)) for t in partial for s in toom_cook.schemes(taps, stride))
        partial = [
            tiling
            for tiling in grown
            if tiling.points <= _MOST_POINTS
            and math.prod([s.dense_gain for s in tiling.schemes]) <= most_gain
            and math.prod([s.typical_gain for s in tiling.schemes])
            <= _MOST_TYPICAL_GAIN[dtype.itemsize]
        ]
    for tiling in sorted(partial, key=lambda tiling: tiling.points):
        best.setdefault(tuple(scheme.tile for scheme in tiling.schemes), tiling)
    return [(tiling, tiling.points, sizes) for sizes, tiling in best.items() if max(sizes) > 1]


class Tiled(Algorithm):
    def __init__(self, correlation: Correlation, machine: Machine, tiling: Tiling) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.tiling = tiling
        self.name = f"Winograd {tiling}"
        self.product = product_for(machine, c.compute, c.compute, c.outputs)
        self.x_lanes, self.y_lanes = machine.lanes(c.compute, c.inputs), self.product.whole.lanes
        self.spreads = [Spread.dense(axis) for axis in c.axes]
        self.tile_spans = [s.tile * a.dilation for s, a in zip(tiling.schemes, c.axes, strict=True)]

    @property
    def cycles(self) -> float:
        # Its many streams suffer more from a busy cache, and it takes longer to compile.
        # Strides multiply the points, and so the streams.
        strided_axes = sum(axis.stride > 1 and axis.taps > 1 for axis in self.correlation.axes)
        return 1.05 * 1.06**strided_axes * super().cycles

    @property
    def signs(self) -> tuple[Signs, Signs]:
        """For tiles of x and of y."""
        rank, dtype = len(self.tiling.along(self.spreads)), self.correlation.compute
        return Signs(rank, dtype, self.x_lanes), Signs(rank, dtype, self.y_lanes)

    def count_tiles(self, box: Sequence[int]) -> int:
        return math.prod(map(_tiles, box, self.correlation.axes, self.tiling.schemes))

    def x_cost(self, box: Sequence[int], inputs: int) -> tuple[float, int]:
        """The cycles to gather, check and transform a box of x, and the bytes of its patch."""
        counts = list(map(round_up, box, self.tile_spans))
        cycles, x_bytes = self.x_cycles(self.spreads, counts, inputs, planar=False)
        vectors = -(-inputs // self.x_lanes)
        pixels = x_bytes / inputs / self.itemsize
        per_tile = vectors * self.tiling.cycles["B"] + 40
        return cycles + pixels * (0.7 * vectors + 5) + self.count_tiles(box) * per_tile, x_bytes

    def patches(self, counts: Sequence[int], inputs: int, outputs: int) -> tuple[Patch, Patch]:
        c = self.correlation
        spans, pointwise = self.tile_spans, [Spread()] * self.rank
        x = Patch(self.spreads, counts, inputs, c.compute, granules=spans, padded_to=self.x_lanes)
        y = Patch(pointwise, counts, outputs, c.compute, granules=spans, padded_to=self.y_lanes)
        return x, y
