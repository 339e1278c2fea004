"""Sorting a box's tiles into those that the guard lets through and those to compute directly."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import guard
from tfconv.engines.cpu.algorithms.guard import Extremes, PixelMagnitudes
from tfconv.engines.cpu.algorithms.toom_cook import Scheme
from tfconv.engines.cpu.boxes import Box, cells_inside
from tfconv.engines.cpu.codegen import Function, Index, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.job import Arena, Table
from tfconv.engines.cpu.patch import Layout, Patch

# The share of the exponents that data may use: 2**±60 in float32, and 2**±47 for two such factors.
_RANGE, _GRADIENT_RANGE = 0.47, 0.37
_X_RATIO, _X_SPREAD = 16, 256
# Real gradients vary widely from pixel to pixel. This only catches zeros and no-data values.
_DY_RATIO = 1024
_SAFE, _CAREFUL, _REFUSED = range(3)


class Room(NamedTuple, Generic[N]):
    """Where a box's patches and lists lie in the scratch, in bytes, and their sizes."""

    x_at: N
    y_at: N
    x_pixels: N
    y_pixels: N
    x_pitch: N
    first_map_at: N
    second_map_at: N
    # Pairs of offsets for each safe tile: between its slot and each patch, in the order of travel.
    x_tiles_at: N
    y_tiles_at: N
    x_slot_pitch: N
    y_slot_pitch: N
    refused_at: N  # for each output of the other tiles, its offsets in x and in y


class Axis(NamedTuple, Generic[N]):
    tile: N
    taps: N
    cells: N
    dilation: N
    stride: N
    x_map_step: N
    y_map_step: N


def make_room(
    scratch: Arena, itemsize: int, schemes: Sequence[Scheme], x: Patch, y: Patch,
    tiles: int, slot_pitches: tuple[int, int],
) -> Table:  # fmt: skip
    pixels = max(x.pixels, y.pixels) + guard.SLACK
    room = Room(
        x_at=scratch.take(x.size, itemsize),
        y_at=scratch.take(y.size, itemsize),
        x_pixels=x.pixels,
        y_pixels=y.pixels,
        x_pitch=x.pixel_pitch,
        first_map_at=scratch.take(pixels, itemsize),
        second_map_at=scratch.take(pixels, itemsize),
        x_tiles_at=scratch.take(2 * tiles),
        y_tiles_at=scratch.take(2 * tiles),
        x_slot_pitch=slot_pitches[0],
        y_slot_pitch=slot_pitches[1],
        refused_at=scratch.take(2 * y.pixels),
    )
    x_steps = [pitch // x.pixel_pitch for pitch in x.pitches]
    y_steps = [pitch // y.pixel_pitch for pitch in y.pitches]
    axes = [
        Axis(s.tile, s.taps, s.cells, spread.dilation, spread.pace, *steps)
        for s, spread, *steps in zip(schemes, x.spreads, x_steps, y_steps, strict=True)
    ]
    return Table.of(room, *axes)


class Tiles:
    """In a kernel: a room, with the patches and lists in it."""

    def __init__(
        self, k: Function, table: Int, scratch: Pointer, rank: int, dtype: np.dtype
    ) -> None:
        self.table, self.scratch = table, scratch
        self.room: Room[Int] = k.read(Room, table.pointer())
        first = table.pointer() + len(Room._fields)
        self.axes: list[Axis[Int]] = [k.read(Axis, first, axis) for axis in range(rank)]
        self.x, self.y = (scratch.at_byte(at, dtype) for at in (self.room.x_at, self.room.y_at))
        self.x_tiles, self.y_tiles, self.refused = map(
            scratch.at_byte, (self.room.x_tiles_at, self.room.y_tiles_at, self.room.refused_at)
        )

    def dilated(self, steps: Sequence[Index]) -> list[Int]:
        """The steps within a tile."""
        return [axis.dilation * step for axis, step in zip(self.axes, steps, strict=True)]


class Sorted(NamedTuple):
    safe: Int  # tiles, of which the last `careful` need shorter blocks
    careful: Int
    refused: Int  # outputs


class _Tile(NamedTuple):
    corner: list[Int]  # its first output within the box
    counts: list[Index]  # of its outputs that exist


@attrs.frozen(cache_hash=True)
class Sorter(Routine, abc.ABC):
    """Sizes are run-time values here, so that one sorter serves all tilings."""

    rank: int
    x_magnitudes: PixelMagnitudes

    def call(
        self, k: Function, tiles: Tiles, x_layout: Layout, box: Box, y_steps: Sequence[Index],
        inputs: Int, settings: Sequence[Int],
    ) -> Sorted:  # fmt: skip
        place = k.table([*box.origins, *box.counts, *y_steps])
        found = k.table([0, 0, 0])
        tables = tiles.table, tiles.scratch, x_layout.table, place
        k.call(self, *tables, inputs, k.table(settings), found)
        return k.read(Sorted, found)

    @abc.abstractmethod
    def _measure(
        self, k: Function, tiles: Tiles, maps: list[Pointer], inputs: Int, settings: Pointer
    ) -> None:
        """Fill the two maps of magnitudes."""

    @abc.abstractmethod
    def _grade(
        self, k: Function, tiles: Tiles, maps: list[Pointer], layout: Layout, box: Box, tile: _Tile,
        settings: Pointer,
    ) -> Int:  # fmt: skip
        """One of _SAFE, _CAREFUL and _REFUSED."""

    @abc.abstractmethod
    def _y_pair(self, in_patch: Index, slot: Int) -> tuple[Index, Index]: ...

    def emit(
        self, k: Function, table: Int, scratch: Pointer, x_table: Int, place: Pointer,
        inputs: Int, settings: Pointer, found: Pointer,
    ) -> None:  # fmt: skip
        rank, dtype = self.rank, self.x_magnitudes.dtype
        tiles, layout = Tiles(k, table, scratch, rank, dtype), Layout(k, x_table, rank)
        room, x_steps = tiles.room, layout.paces
        origins, counts, y_steps = ([place[i * rank + a] for a in range(rank)] for i in range(3))
        box = Box(origins, counts)
        maps = [
            scratch.at_byte(at, bits_dtype(dtype)) for at in (room.first_map_at, room.second_map_at)
        ]
        self._measure(k, tiles, maps, inputs, settings)

        safe, careful, refused = found, found + 1, found + 2
        # The careful tiles are listed after the others, in a second round if there are any.
        with k.loop(_REFUSED) as turn, k.when(turn.equals(_SAFE) | (careful[0] > 0)):
            careful[0] = 0
            with _each_tile(k, box, tiles.axes) as tile:
                grade = self._grade(k, tiles, maps, layout, box, tile, settings)
                x_at = dot(tile.corner, x_steps)
                y_at = dot(tile.corner, y_steps)
                careful[0] += grade.equals(_CAREFUL).to_int()
                with k.when(grade.equals(turn)):
                    slot = safe[0]
                    _write(tiles.x_tiles, slot, x_at, slot * room.x_slot_pitch)
                    _write(tiles.y_tiles, slot, *self._y_pair(y_at, slot * room.y_slot_pitch))
                    safe[0] = slot + 1
                with k.when(grade.equals(_REFUSED) & turn.equals(0)), k.loops(tile.counts) as index:
                    within = dot(index, tiles.dilated(x_steps)), dot(index, tiles.dilated(y_steps))
                    _write(tiles.refused, refused[0], x_at + within[0], y_at + within[1])
                    refused[0] += 1


@attrs.frozen(cache_hash=True)
class ForwardSorter(Sorter):
    """Settings: the ratio and the faintest magnitude that the filter allows, and the bonus."""

    def _measure(
        self, k: Function, tiles: Tiles, maps: list[Pointer], inputs: Int, settings: Pointer
    ) -> None:
        pixels, pitch = tiles.room.x_pixels, tiles.room.x_pitch
        k.call(self.x_magnitudes, tiles.x, pixels, pitch, inputs, *maps)
        steps = tiles.dilated([axis.x_map_step for axis in tiles.axes])
        guard.widen_to_windows(k, maps, pixels, [axis.taps for axis in tiles.axes], steps)

    def _grade(
        self, k: Function, tiles: Tiles, maps: list[Pointer], layout: Layout, box: Box, tile: _Tile,
        settings: Pointer,
    ) -> Int:  # fmt: skip
        steps = [axis.x_map_step * axis.stride for axis in tiles.axes]
        maxima, norms = (magnitudes + dot(tile.corner, steps) for magnitudes in maps)
        extremes = Extremes.over(k, maxima, norms, tile.counts, tiles.dilated(steps))
        is_strong = extremes.highest.equals(0) | (extremes.highest > settings[1])
        passes = extremes.are_safe(self.x_magnitudes.dtype, settings[0] + settings[2], _RANGE)
        needs_care = extremes.highest - extremes.lowest > settings[0]
        return (is_strong & passes).select(needs_care.to_int() * _CAREFUL, k.int(_REFUSED))

    def _y_pair(self, in_patch: Index, slot: Int) -> tuple[Index, Index]:
        return slot, in_patch


@attrs.frozen(cache_hash=True)
class GradientSorter(Sorter):
    """Its setting is the number of channels of dy.

    A pixel at the border, or one that meets only zeros of dy, belongs to some taps' sums and not to
    others. So each tap must have a product near the largest that x and dy could form, as it has if
    all of x's pixels are of like size. Those of dy must always be: the edge of a mask is summed
    directly, whatever x holds under it. A mask on some channels does not show in a pixel's
    magnitude, so x's pixels may not spread so far that a large one's rounding would matter.
    """

    dy_magnitudes: PixelMagnitudes

    def _measure(
        self, k: Function, tiles: Tiles, maps: list[Pointer], inputs: Int, settings: Pointer
    ) -> None:
        room = tiles.room
        k.call(self.x_magnitudes, tiles.x, room.x_pixels, room.x_pitch, inputs, maps[0], 0)
        k.call(
            self.dy_magnitudes, tiles.y, room.y_pixels, room.y_slot_pitch, settings[0], maps[1], 0
        )

    def _grade(
        self, k: Function, tiles: Tiles, maps: list[Pointer], layout: Layout, box: Box, tile: _Tile,
        settings: Pointer,
    ) -> Int:  # fmt: skip
        xs, real = maps[0], []  # the part of the tile that is not padding
        for origin, corner, walk, axis in zip(
            box.origins, tile.corner, layout.walks, tiles.axes, strict=True
        ):
            start = (origin + corner) * walk.stride - walk.before
            low, high = cells_inside(k, start, axis.dilation, walk.extent, axis.cells)
            xs += (corner * walk.stride + low * axis.dilation) * axis.x_map_step
            real.append(high - low)
        x_steps = [a.x_map_step for a in tiles.axes]
        dy_steps = [a.y_map_step for a in tiles.axes]
        dys, dtype = maps[1] + dot(tile.corner, dy_steps), self.x_magnitudes.dtype
        of_x = Extremes.over(k, xs, xs, real, tiles.dilated(x_steps))
        of_dy = Extremes.over(k, dys, dys, tile.counts, tiles.dilated(dy_steps))
        x_ratio, x_spread, dy_ratio = (
            guard.ratio_bits(ratio, dtype) for ratio in (_X_RATIO, _X_SPREAD, _DY_RATIO)
        )
        with k.when(of_x.highest - of_x.lowest > x_ratio, carry=(lowest := [of_x.lowest])):
            lowest[0] = self._weakest_tap(k, tiles, maps, tile, of_dy.highest)
        x_is_safe = Extremes(lowest[0], of_x.highest).are_safe(dtype, x_ratio, _GRADIENT_RANGE)
        x_is_safe &= of_x.highest - of_x.lowest <= x_spread
        is_safe = x_is_safe & of_dy.are_safe(dtype, dy_ratio, _GRADIENT_RANGE)
        return is_safe.select(k.int(_SAFE), k.int(_REFUSED))

    def _weakest_tap(
        self, k: Function, tiles: Tiles, maps: list[Pointer], tile: _Tile, largest_dy: Int
    ) -> Int:
        """The least over the taps of their largest product, as a magnitude of x."""
        x_steps = [axis.x_map_step * axis.stride for axis in tiles.axes]
        dy_steps = [axis.y_map_step for axis in tiles.axes]
        xs = maps[0] + dot(tile.corner, x_steps)
        dys = maps[1] + dot(tile.corner, dy_steps)
        weakest = [k.int(guard.LARGEST)]
        with k.loops([axis.taps for axis in tiles.axes], carry=weakest) as tap:
            met = xs + dot(tap, tiles.dilated([axis.x_map_step for axis in tiles.axes]))
            strongest = [k.int(0)]
            with k.loops(tile.counts, carry=strongest) as index:
                shortfall = largest_dy - dys[dot(index, tiles.dilated(dy_steps))]
                strongest[0] = strongest[0].max(met[dot(index, tiles.dilated(x_steps))] - shortfall)
            weakest[0] = weakest[0].min(strongest[0])
        return weakest[0]

    def _y_pair(self, in_patch: Index, slot: Int) -> tuple[Index, Index]:
        return in_patch, slot


def _write(pairs: Pointer, position: Int, first: Index, second: Index) -> None:
    pairs[2 * position], pairs[2 * position + 1] = first, second


@contextlib.contextmanager
def _each_tile(k: Function, box: Box, axes: Sequence[Axis[Int]]) -> Iterator[_Tile]:
    """A dilated axis interleaves the tiles of its phases. The first axis has no taps."""
    with contextlib.ExitStack() as nest:
        tile = _Tile([nest.enter_context(k.loop(box.counts[0]))], [1])
        for count, axis in zip(box.counts[1:], axes[1:], strict=True):
            group = nest.enter_context(k.loop(count, step=axis.dilation * axis.tile))
            corner = nest.enter_context(k.loop((group + axis.dilation).min(count), start=group))
            tile.corner.append(corner)
            tile.counts.append(cells_inside(k, corner, axis.dilation, count, axis.tile)[1])
        yield tile
