"""Cutting a correlation into blocks for the FFT, and what that costs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import fft
from numpy.lib.stride_tricks import as_strided

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.blocking import Cost, choose_box
from tfconv.engines.cpu.machine import Machine

# A range of the groups, then of the outputs along each axis.
Block = tuple[range, ...]
Cut = tuple[Any, ...]  # an ellipsis, then slices

FEWEST_TAPS = 64  # no filter below this gains, so none is weighed
_BLOCK_CYCLES = 400_000  # the Python around one block
_BLOCK_BYTES = 24 << 20  # beyond this, a block's arrays are worth more cuts
_MOST_SPECTRA_BYTES = 256 << 20


@functools.lru_cache(maxsize=4096)
def fast_length(least: int) -> int:
    """The first length from `least` on that has no prime factor above 5."""
    best = 1 << (least - 1).bit_length()
    for threes, fives in itertools.product(range(5), range(4)):
        odd = 3**threes * 5**fives
        best = min(best, odd << max((-(-least // odd) - 1).bit_length(), 1))
    return best


class Blocks:
    """Arrays here are viewed as [group, channel, axes...], and filters with both channel axes."""

    def __init__(self, correlation: Correlation, machine: Machine, *, gradient: bool) -> None:
        self.correlation = c = correlation
        self._gradient = gradient
        rank = len(c.axes)
        self.axes = tuple(i - rank for i, axis in enumerate(c.axes) if axis.taps > 1)
        self.reaches = [(axis.taps - 1) * axis.dilation + 1 for axis in c.axes]
        self.extents = (c.groups, *c.positions)
        team = machine.nominal_threads
        self.box, self.cycles = choose_box(self.extents, [1] * (rank + 1), self._cost, team, 0.3)
        self.shape = self._shape(self.box[1:])
        self.lengths = [self.shape[axis] for axis in self.axes]
        self.name = f"FFT in blocks of {'x'.join(map(str, self.lengths))}"
        points = math.prod(self.lengths)
        self.filter_cycles = c.groups * c.inputs * c.outputs * points * _cycles_per_point(points)
        if 8 * points * c.groups * c.inputs * c.outputs > max(_MOST_SPECTRA_BYTES, 128 * c.terms):
            self.cycles = math.inf

    def _shape(self, counts: Sequence[int]) -> list[int]:
        spans = (
            (count - 1) * axis.stride + reach
            for count, axis, reach in zip(counts, self.correlation.axes, self.reaches, strict=True)
        )
        return [fast_length(s) if r > 1 else s for s, r in zip(spans, self.reaches, strict=True)]

    def _cost(self, box: Sequence[int]) -> Cost:
        c, shape = self.correlation, self._shape(box[1:])
        cells, pairs = box[0] * math.prod(shape), c.inputs * c.outputs
        transforms = c.inputs + c.outputs + pairs * self._gradient
        per_cell = transforms * _cycles_per_point(math.prod(shape[axis] for axis in self.axes))
        passes = 2 if self._gradient and c.dtype.itemsize == 8 else 1
        cycles = _BLOCK_CYCLES + passes * cells * (per_cell + 4 * pairs)
        return Cost(cycles, 16 * cells * transforms / _BLOCK_BYTES)

    def __iter__(self) -> Iterator[Block]:
        cuts = (
            [range(start, min(start + size, extent)) for start in range(0, extent, size)]
            for extent, size in zip(self.extents, self.box, strict=True)
        )
        return itertools.product(*cuts)

    def view_x(self, flat: np.ndarray) -> np.ndarray:
        c = self.correlation
        axes = [(axis.extent, axis.x_step) for axis in c.axes]
        return _view(
            flat, (c.groups, c.inputs * c.x_channel_step), (c.inputs, c.x_channel_step), *axes
        )

    def view_y(self, flat: np.ndarray) -> np.ndarray:
        c = self.correlation
        axes = [(axis.positions, axis.y_step) for axis in c.axes]
        return _view(
            flat, (c.groups, c.outputs * c.y_channel_step), (c.outputs, c.y_channel_step), *axes
        )

    def view_w(self, flat: np.ndarray) -> np.ndarray:
        c = self.correlation
        channels = (
            (c.groups, c.w_group_step),
            (c.inputs, c.w_input_step),
            (c.outputs, c.w_output_step),
        )
        return _view(flat, *channels, *((axis.taps, axis.w_step) for axis in c.axes))

    def patch(self, x: np.ndarray, block: Block) -> np.ndarray:
        """All that a block reads, padded with zeros to the size of the transform."""
        groups, *outputs = block
        shape, read, written = list(self.shape), [], []
        for i, (axis, reach) in enumerate(zip(self.correlation.axes, self.reaches, strict=True)):
            start = outputs[i].start * axis.stride - axis.before
            span = (len(outputs[i]) - 1) * axis.stride + reach
            low = max(start, 0)
            high = max(min(start + span, axis.extent), low)
            read.append(slice(low, high))
            written.append(slice(low - start, high - start))
            shape[i] = span if reach == 1 else shape[i]
        patch = np.zeros((len(groups), x.shape[1], *shape))
        patch[:, :, *written] = x[groups.start : groups.stop, :, *read]
        return patch

    def outputs_in_patch(self, block: Block) -> Cut:
        axes = zip(block[1:], self.correlation.axes, strict=True)
        return (..., *(slice(0, len(outputs) * a.stride, a.stride) for outputs, a in axes))

    @property
    def taps_in_patch(self) -> Cut:
        axes = zip(self.reaches, self.correlation.axes, strict=True)
        return (..., *(slice(0, reach, axis.dilation) for reach, axis in axes))

    def spectrum(self, cells: np.ndarray) -> np.ndarray:
        *outer, last = self.axes
        spectrum = fft.rfft(cells, self.shape[last], last)
        for axis in outer:
            in_place = spectrum.shape[axis] == self.shape[axis]
            spectrum = fft.fft(spectrum, self.shape[axis], axis, out=spectrum if in_place else None)
        return spectrum

    def inverse(self, spectrum: np.ndarray, wanted: Cut) -> np.ndarray:
        """The wanted cells of the inverse transform. It overwrites the spectrum."""
        *outer, last = self.axes
        for axis in range(1 - len(wanted), 0):
            if axis in outer:
                fft.ifft(spectrum, axis=axis, out=spectrum)
            if axis != last:
                spectrum = spectrum[along(axis, wanted[axis])]
        return fft.irfft(spectrum, self.shape[last], last)[along(last, wanted[last])]


def along(axis: int, cut: slice) -> Cut:
    """The index that cuts one axis, counted from the end."""
    return (..., cut, *[slice(None)] * (-1 - axis))


def select(block: Block) -> tuple[slice, ...]:
    """The index of a block in a view of y."""
    groups, *outputs = (slice(cut.start, cut.stop) for cut in block)
    return (groups, slice(None), *outputs)


def _cycles_per_point(points: int) -> float:
    """For a real transform, with its share of the copies and checks around it."""
    return 1.5 * math.log2(points) + 8


def _view(flat: np.ndarray, *axes: tuple[int, int]) -> np.ndarray:
    shape, steps = zip(*axes, strict=True)
    return as_strided(flat, shape, [step * flat.itemsize for step in steps])
