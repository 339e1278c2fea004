"""Patches.

A task computes one box of outputs. It first copies all that the box reads into a patch of its own:
padded with zeros, in the compute dtype, in the order that suits the kernel. So no kernel has
borders, layouts or half precision to think about. Results leave through a patch in the same way.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation, Span
from tfconv.engines.cpu.boxes import Box, cells_inside, outer_sum, round_up
from tfconv.engines.cpu.codegen import Function, Index, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Table
from tfconv.engines.cpu.machine import CACHE_LINE
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.forking import cached_property

_LONG_ROW = 100  # from here on, aligning a plane's rows is worth the cells that it wastes


def skewed(count: int, dtype: np.dtype) -> int:
    """A pitch of at least `count` that spreads successive rows over the sets of a cache."""
    line = CACHE_LINE // dtype.itemsize
    return count + line if count % (2 * line) == 0 else count


class Spread(NamedTuple):
    """How one axis lies in a patch: as `bands` runs of cells that are `step` apart in the array.

    Tap j reads band j % bands. Within a band, neighbouring outputs are `pace` cells apart.
    """

    taps: int = 1
    dilation: int = 1
    bands: int = 1
    step: int = 1
    pace: int = 1

    @classmethod
    def dense(cls, axis: Span) -> Spread:
        """One band, which skips only what no window can read."""
        step = math.gcd(axis.stride, axis.dilation) if axis.taps > 1 else axis.stride
        return cls(axis.taps, axis.dilation, 1, step, axis.stride // step)

    @classmethod
    def phased(cls, axis: Span) -> Spread:
        """A band per stride phase, so that neighbouring outputs read neighbouring cells."""
        return cls(axis.taps, axis.dilation, min(axis.taps, cls.dense(axis).pace), axis.stride)

    @classmethod
    def compact(cls, axis: Span, count: int, *, phased: bool = False) -> Spread:
        """The usual spread for `count` outputs, or a band per tap where that is smaller."""
        usual = cls.phased(axis) if phased else cls.dense(axis)
        apart = cls(axis.taps, axis.dilation, axis.taps, axis.stride)
        return apart if axis.taps * count < usual.bands * usual.cells(count) else usual

    def cell(self, tap: int) -> int:
        return (tap - tap % self.bands) * self.dilation // self.step

    def cells(self, count: int) -> int:
        """The length of a band that serves `count` outputs."""
        return (count - 1) * self.pace + self.cell(self.taps - 1) + 1


class _Channels(NamedTuple, Generic[N]):
    array_step: N
    pitch: N
    planar: N
    padded_to: N  # the multiple up to which channels are zeros


class _Walk(NamedTuple, Generic[N]):
    extent: N
    stride: N
    before: N
    array_step: N
    granule: N
    bands: N
    band_step: N
    band_pitch: N
    step: N
    pace: N
    reach: N
    pitch: N


class Patch:
    """The shape of a patch. It depends on the box, but not on the size of the array."""

    def __init__(
        self, spreads: Sequence[Spread], box: Sequence[int], channels: int, dtype: np.dtype, *,
        planar: bool = False, granules: Sequence[int] | None = None, padded_to: int = 1,
    ) -> None:  # fmt: skip
        """`granules` round each box up to whole tiles, and `padded_to` its channels to vectors."""
        self.spreads = spreads
        self.granules = granules or [1] * len(box)
        self.pitches: list[int] = []
        self.band_pitches: list[int] = []
        size = self.pixel_pitch = 1 if planar else skewed(round_up(channels, padded_to), dtype)
        for spread, count, granule in zip(
            spreads[::-1], box[::-1], self.granules[::-1], strict=True
        ):
            self.pitches.insert(0, size)
            self.band_pitches.insert(0, size * spread.cells(round_up(count, granule)))
            size = self.band_pitches[0] * spread.bands
            if planar and size > _LONG_ROW and len(self.pitches) == 1:
                size = skewed(round_up(size, 16), dtype)
        self.pixels = size // self.pixel_pitch
        self.channel_pitch = skewed(size, dtype) if planar else 1
        self.size = self.channel_pitch * channels if planar else size
        self._flags = planar, padded_to

    @cached_property
    def paces(self) -> list[int]:
        """Along each axis, the offset between the windows of neighbouring outputs."""
        return [s.pace * pitch for s, pitch in zip(self.spreads, self.pitches, strict=True)]

    def tap_offsets(self) -> np.ndarray:
        """Where each tap of a window lies, in the filter's order."""
        return outer_sum(
            [tap % s.bands * band_pitch + s.cell(tap) * pitch for tap in range(s.taps)]
            for s, band_pitch, pitch in zip(
                self.spreads, self.band_pitches, self.pitches, strict=True
            )
        )

    def repitched(self, pitches: Sequence[int], channel_pitch: int) -> Patch:
        """For a kernel that lays out its planes itself. It must have one band on each axis."""
        patch = copy.copy(self)
        patch.pitches, patch.channel_pitch = list(pitches), channel_pitch
        return patch

    def of_x(self, correlation: Correlation) -> Table:
        places = [(a.extent, a.stride, a.before, a.x_step) for a in correlation.axes]
        return self._layout(correlation.x_channel_step, places)

    def of_y(self, correlation: Correlation) -> Table:
        places = [(a.positions, 1, 0, a.y_step) for a in correlation.axes]
        return self._layout(correlation.y_channel_step, places)

    def _layout(self, channel_step: int, places: list[tuple[int, int, int, int]]) -> Table:
        walks = [
            _Walk(
                *place, granule, s.bands, s.dilation, band_pitch, s.step, s.pace, s.cells(1), pitch
            )
            for place, granule, s, band_pitch, pitch in zip(
                places, self.granules, self.spreads, self.band_pitches, self.pitches, strict=True
            )
        ]
        return Table.of(_Channels(channel_step, self.channel_pitch, *self._flags), *walks)


class Layout:
    """In a kernel, the table that ties a patch to its array."""

    def __init__(self, k: Function, table: Int, rank: int) -> None:
        self.table = table
        self.channels = k.read(_Channels, table.pointer())
        first = table.pointer() + len(_Channels._fields)
        self.walks = [k.read(_Walk, first, axis) for axis in range(rank)]

    def region(self, array: Pointer, box: Box) -> tuple[Pointer, Int]:
        """The memory that holds a box, or none if the box has only a small share of it."""
        first, cells, last = array, self.channels.array_step.equals(1).to_int(), self.walks[-1]
        span = last.array_step
        for origin, count, walk in zip(box.origins, box.counts, self.walks, strict=True):
            start = origin * walk.stride - walk.before
            length = ((count - 1) * walk.pace + walk.reach - 1) * walk.step + 1
            low, high = start.max(0), (start + length).min(walk.extent)
            first += low * walk.array_step
            span += (high - low - 1) * walk.array_step
            cells *= high - low
        return first, (span <= 2 * cells * last.array_step).to_int() * span

    def whole(self, k: Function) -> Box:
        return Box([k.int(0)] * len(self.walks), [walk.extent for walk in self.walks])

    def tight(self, k: Function, box: Box) -> Layout:
        """The layout of a patch of y that leaves no gaps after the short rows of a clipped box."""
        walks: list[_Walk[Int]] = []
        pitch = self.walks[-1].pitch
        for walk, count in zip(self.walks[::-1], box.counts[::-1], strict=True):
            walks.insert(0, walk._replace(pitch=pitch))
            pitch *= count
        table = k.table([*self.channels, *(field for walk in walks for field in walk)])
        return Layout(k, table.address(), len(walks))

    @property
    def pitches(self) -> list[Int]:
        return [walk.pitch for walk in self.walks]

    @property
    def paces(self) -> list[Int]:
        return [walk.pitch * walk.pace for walk in self.walks]

    @property
    def array_paces(self) -> list[Int]:
        return [walk.array_step * walk.stride for walk in self.walks]

    @property
    def array_steps(self) -> list[Int]:
        return [walk.array_step for walk in self.walks]


@attrs.frozen(cache_hash=True)
class Transfer(Routine):
    """Fills a box's patch from an array, or empties it into one."""

    rank: int
    copy: Copy
    clear: Clear | None  # None on the way out

    @classmethod
    def gather(cls, c: Correlation) -> Transfer:
        return cls(len(c.axes), Copy(c.dtypes.x, c.compute), Clear(c.compute))

    @classmethod
    def scatter(cls, c: Correlation, totals: np.dtype) -> Transfer:
        return cls(len(c.axes), Copy(totals, c.dtypes.y), None)

    def call(
        self, k: Function, layout: Layout, box: Box, array: Pointer, patch: Pointer,
        first_channel: Int, channels: Index,
    ) -> None:  # fmt: skip
        dtype = self.copy.source if self.clear else self.copy.target
        array = array.of(dtype) + first_channel * layout.channels.array_step
        k.call(self, layout.table, k.table(box.origins + box.counts), array, patch, channels)

    def emit(
        self, k: Function, table: Int, box: Pointer, array: Pointer, patch: Pointer, channels: Int
    ) -> None:
        layout = Layout(k, table, self.rank)
        origins, counts = ([box[i * self.rank + axis] for axis in range(self.rank)] for i in (0, 1))
        if self.clear:
            array = array.of(self.copy.source)
            patch = patch.of(self.copy.target)
            self._fill(k, self.clear, layout, Box(origins, counts), array, patch, channels)
            return
        array = array.of(self.copy.target) + dot(origins, layout.array_steps)
        last, across = layout.walks[-1], layout.channels
        with k.loops(counts[:-1]) as index:
            source = patch.of(self.copy.source) + dot(index, layout.pitches[:-1])
            target = array + dot(index, layout.array_steps[:-1])
            pixels = counts[-1], last.pitch, last.array_step
            k.call(self.copy, source, target, *pixels, channels, across.pitch, across.array_step)

    def _fill(
        self, k: Function, clear: Clear, layout: Layout, box: Box, array: Pointer, patch: Pointer,
        channels: Int,
    ) -> None:  # fmt: skip
        across = layout.channels
        lengths = [
            (count.ceil_div(walk.granule) * walk.granule - 1) * walk.pace + walk.reach
            for count, walk in zip(box.counts, layout.walks, strict=True)
        ]
        planes = (across.planar > 0).select(channels, k.int(1)), across.pitch
        last_vector = channels // across.padded_to * across.padded_to
        with contextlib.ExitStack() as nest:
            for origin, walk, length in zip(box.origins, layout.walks, lengths, strict=True):
                band = nest.enter_context(k.loop(walk.bands))
                start = origin * walk.stride - walk.before + band * walk.band_step
                low, high = cells_inside(k, start, walk.step, walk.extent, length)
                patch += band * walk.band_pitch
                with k.when(high - low < length):
                    clear.call(k, patch, low * walk.pitch, *planes)
                    clear.call(k, patch + high * walk.pitch, (length - high) * walk.pitch, *planes)
                is_last = walk is layout.walks[-1]
                cell = low if is_last else nest.enter_context(k.loop(high, start=low))
                array += (start + cell * walk.step) * walk.array_step
                patch += cell * walk.pitch
            with k.when(last_vector < channels):
                clear.call(k, patch + last_vector, across.padded_to, high - low, walk.pitch)
            pixels = high - low, walk.step * walk.array_step, walk.pitch
            k.call(self.copy, array, patch, *pixels, channels, across.array_step, across.pitch)
