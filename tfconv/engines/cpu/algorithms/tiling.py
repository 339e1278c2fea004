"""What Winograd's forward pass and filter gradient share: tiles, their choice and their cost."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfconv.engines.cpu.algorithms import toom_cook
from tfconv.engines.cpu.algorithms.base import Algorithm
from tfconv.engines.cpu.algorithms.guard import tolerated_gain
from tfconv.engines.cpu.algorithms.toom_cook import Scheme
from tfconv.engines.cpu.codegen import Function, Index, Int, Pointer
from tfconv.engines.cpu.correlation import Correlation, Span
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.patch import Box, Patch, Spread, round_up
from tfconv.engines.cpu.routines.product import product_for
from tfconv.engines.cpu.routines.transform import Transform, linear_program

# Trained filters and real activations make the guard's test this many times stricter than random
# weights on flat data do. A tiling without this margin would send too many tiles the direct way.
_HEADROOM = 2.2
# In float32 this keeps the relative error on normal random data under 4e-6.
_MOST_TYPICAL_GAIN = {4: 22.0, 8: 90.0}
_MOST_POINTS = 512
_MOST_PATCH_BYTES = 4 << 20
_CANDIDATES = 4


class Tiling(NamedTuple):
    """A scheme for each axis."""

    schemes: tuple[Scheme, ...]

    @property
    def points(self) -> int:
        return math.prod([scheme.products for scheme in self.schemes])

    @property
    def dense_gain(self) -> float:
        return math.prod([scheme.dense_gain for scheme in self.schemes])

    def transform(
        self, name: str, dtype: np.dtype, lanes: int, *, transposed: bool = False
    ) -> Transform:
        matrices = tuple(scheme.matrix(name, transposed=transposed) for scheme in self.schemes)
        return Transform(dtype, lanes, matrices)

    def __str__(self) -> str:
        spatial = self.schemes[1:]
        tile, taps = ("x".join(str(getattr(s, size)) for s in spatial) for size in ("tile", "taps"))
        return f"F({tile}, {taps})"


@functools.lru_cache(maxsize=1024)
def transform_cycles(tiling: Tiling, name: str, *, transposed: bool = False) -> float:
    """For one tile and one vector of channels."""
    matrices = [scheme.matrix(name, transposed=transposed) for scheme in tiling.schemes]
    shape, cycles = [len(matrix[0]) for matrix in matrices], 8.0
    for axis, matrix in enumerate(matrices):
        lines, shape[axis] = math.prod(shape) // shape[axis], len(matrix)
        if matrix != ((1,),):
            operations = linear_program(matrix).operations
            cycles += lines * (operations / 2.5 + 0.7 * (len(matrix) + len(matrix[0])) + 1)
    # Each point lies in a line of its own, and many points overflow the level-1 cache.
    return cycles + tiling.points * (0.6 if tiling.points <= 100 else 1.2)


def _tiles(count: int, axis: Span, scheme: Scheme) -> int:
    """A dilated axis interleaves the tiles of its phases."""
    groups, rest = divmod(count, scheme.tile * axis.dilation)
    return groups * axis.dilation + min(rest, axis.dilation)


def promising(correlation: Correlation) -> Iterator[Tiling]:
    """The few accurate enough tilings with the least arithmetic, by a rough count."""
    c = correlation
    if c.taps == 1 or len(c.axes) > 5 or any(a.stride > 1 and a.dilation > 1 for a in c.axes):
        return
    if any(a.taps == 1 and a.stride > 1 for a in c.axes) or c.inputs * c.outputs < 16:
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
        # Reading a transformed filter costs as much as using it for a few tiles.
        return (count + 3) * points

    most_gain = tolerated_gain(c.compute, c.inputs) / _HEADROOM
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
            and tiling.dense_gain <= most_gain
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

    def count_tiles(self, box: Sequence[int]) -> int:
        return math.prod(map(_tiles, box, self.correlation.axes, self.tiling.schemes))

    def x_cost(self, box: Sequence[int], inputs: int) -> tuple[float, int]:
        """The cycles to gather, check and transform a box of x, and the bytes of its patch."""
        counts = list(map(round_up, box, self.tile_spans))
        cycles, x_bytes = self.x_cycles(self.spreads, counts, inputs, planar=False)
        vectors, pixels = (
            -(-inputs // self.x_lanes),
            x_bytes / inputs / self.correlation.compute.itemsize,
        )
        per_tile = vectors * transform_cycles(self.tiling, "B") + 40
        return cycles + pixels * (0.7 * vectors + 5) + self.count_tiles(box) * per_tile, x_bytes

    def patches(self, counts: Sequence[int], inputs: int, outputs: int) -> tuple[Patch, Patch]:
        c = self.correlation
        x, y = (
            Patch(
                spreads, counts, round_up(channels, lanes), c.compute,
                granules=self.tile_spans, zero_channels=total % lanes > 0,
            )
            for spreads, channels, total, lanes in (
                (self.spreads, inputs, c.inputs, self.x_lanes),
                ([Spread()] * self.rank, outputs, c.outputs, self.y_lanes),
            )
        )  # fmt: skip
        return x, y


class Tile(NamedTuple):
    """In a kernel: a tile's first output within its box, and how many of its outputs exist."""

    corner: list[Int]
    counts: list[Int]


@contextlib.contextmanager
def each_tile(
    k: Function, box: Box, sizes: Sequence[int], dilations: Sequence[Int]
) -> Iterator[Tile]:
    tile = Tile([], [])
    with contextlib.ExitStack() as nest:
        for count, size, dilation in zip(box.counts, sizes, dilations, strict=True):
            if size == 1:
                tile.corner.append(nest.enter_context(k.loop(count)))
                tile.counts.append(k.int(1))
                continue
            group = nest.enter_context(k.loop(count, step=dilation * size))
            corner = nest.enter_context(k.loop((group + dilation).min(count), start=group))
            inside = [k.int(size)]
            with k.when(corner + dilation * (size - 1) >= count, carry=inside):
                inside[0] = (count - corner).ceil_div(dilation)
            tile.corner.append(corner)
            tile.counts.append(inside[0])
        yield tile


class Pairs:
    """In a kernel: a growing table of pairs of offsets."""

    def __init__(self, k: Function, table: Pointer) -> None:
        self.table, self._count = table, k.table([0])

    @property
    def count(self) -> Int:
        return self._count[0]

    def append(self, first: Index, second: Index) -> None:
        count = self.count
        self.table[2 * count], self.table[2 * count + 1] = first, second
        self._count[0] = count + 1
