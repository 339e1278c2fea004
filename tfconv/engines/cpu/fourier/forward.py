"""A correlation by overlap-save, with each output as accurate as its own window demands.

A transform spreads rounding in proportion to a block's largest value over all of the block. Where
some windows are far fainter than that, they cannot hold the large values, so they are taken from
a second transform with those values left out, and so on down.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfconv.engines.correlation import Phase
from tfconv.engines.cpu.fourier.blocks import Block, Blocks, along, select
from tfconv.engines.cpu.fourier.crew import in_order

# How much fainter than its block a window may be. The transforms err by under 4e-15 of the largest.
_RATIOS = {2: 1e8, 4: 1e8, 8: 128.0}
_MOST_LEVELS = 16
_EXTREME = 1e100  # a product of two values within this factor of 1 is far from the ends of float64


def is_moderate(magnitude: np.ndarray) -> bool:
    return bool(np.all((magnitude == 0) | ((magnitude > 1 / _EXTREME) & (magnitude < _EXTREME))))


class Filter(NamedTuple):
    spectra: np.ndarray | None  # None if the weights cannot be transformed safely
    floors: np.ndarray  # for each output channel, 0 if it has no negative weight, or minus infinity


def transform_filter(blocks: Blocks, flat: np.ndarray) -> Filter:
    w = blocks.view_w(flat)
    summed = (1, *range(3, w.ndim))
    floors = np.where((w >= 0).all(summed), 0, -np.inf)
    floors = floors.reshape(*floors.shape, *[1] * (w.ndim - 3))
    dilated = np.zeros((*w.shape[:3], *blocks.reaches))
    dilated[blocks.taps_in_patch] = w
    if not is_moderate(np.abs(dilated).max(summed)):
        return Filter(None, floors)
    spectra = blocks.spectrum(dilated)
    return Filter(np.conjugate(spectra, out=spectra), floors)


def correlate(
    blocks: Blocks, flat_x: np.ndarray, w: Filter, flat_y: np.ndarray, threads: int, gain: float
) -> Iterator[Phase]:
    """Write y, and yield the parts of the problem that must be computed directly instead."""
    if w.spectra is None:
        yield Phase(blocks.correlation)
        return
    x, y = blocks.view_x(flat_x), blocks.view_y(flat_y)
    levels = min(max(int(gain), 1), _MOST_LEVELS)

    def work(block: Block) -> Block | None:
        with np.errstate(all="ignore"):
            sums = _guarded(blocks, block, blocks.patch(x, block), w, levels)
            if sums is None:
                return block
            y[select(block)] = sums
        return None

    refused = [block for block in in_order(work, blocks, threads) if block]
    for outputs in dict.fromkeys(block[1:] for block in refused):
        yield blocks.correlation.restricted(outputs)


def _guarded(
    blocks: Blocks, block: Block, patch: np.ndarray, w: Filter, levels: int
) -> np.ndarray | None:
    ratio = _RATIOS[blocks.correlation.dtype.itemsize]
    magnitudes = np.abs(patch) if patch.shape[1] == 1 else np.abs(patch).max(1, keepdims=True)
    top = magnitudes.max()
    if is_moderate(top) and _faintest_window(blocks, block, magnitudes) * ratio >= top:
        return _sums(blocks, block, patch, w)

    windows = _window_maxima(blocks, block, magnitudes)
    sums = np.where(np.isnan(windows), np.nan, 0).repeat(blocks.correlation.outputs, axis=1)
    pending, tops = windows > 0, []
    while pending.any():
        tops.append(windows.max(where=pending, initial=0))
        if len(tops) > levels or not is_moderate(tops[-1]):
            return None
        pending &= windows * ratio < tops[-1]
    for top in tops:
        level = _sums(blocks, block, np.where(magnitudes <= top, patch, 0), w)
        np.copyto(sums, level, where=(windows <= top) & (windows > 0))
    return sums


def _sums(blocks: Blocks, block: Block, patch: np.ndarray, w: Filter) -> np.ndarray:
    assert w.spectra is not None
    groups = slice(block[0].start, block[0].stop)
    spectrum, spectra, floors = blocks.spectrum(patch), w.spectra[groups], w.floors[groups]
    in_place = spectrum.shape[1] == spectra.shape[2] == 1
    total = np.multiply(spectrum[:, :1], spectra[:, 0], out=spectrum if in_place else None)
    for channel in range(1, spectrum.shape[1]):
        total += spectrum[:, channel : channel + 1] * spectra[:, channel]
    sums = blocks.inverse(total, blocks.outputs_in_patch(block))
    if floors.max() == 0:
        has_negatives = patch.min(axis=(1, *blocks.axes), keepdims=True) < 0
        has_negatives = has_negatives[blocks.outputs_in_patch(block)]
        np.maximum(sums, np.where(has_negatives, -np.inf, floors), out=sums)
    return sums


def _faintest_window(blocks: Blocks, block: Block, magnitudes: np.ndarray) -> float:
    """A quick lower bound: a run of half a window's length lies within as many windows."""
    for axis in blocks.axes:
        span = blocks.correlation.axes[axis]
        if span.dilation > 1:
            return 0.0
        half = (span.taps + 1) // 2
        runs = (len(block[axis]) - 1) * span.stride // half + 1
        cells = magnitudes[along(axis, slice(half - 1, half - 1 + runs * half))]
        at = cells.ndim + axis
        magnitudes = cells.reshape(*cells.shape[:at], runs, half, *cells.shape[at + 1 :]).max(
            at + 1
        )
    return float(magnitudes.min())


def _window_maxima(blocks: Blocks, block: Block, magnitudes: np.ndarray) -> np.ndarray:
    """The largest magnitude in each output's window, by doubling. NaN wins over all."""
    for axis in blocks.axes:
        span, covered = blocks.correlation.axes[axis], 1
        while covered < span.taps:
            shift = min(covered, span.taps - covered)
            near, far = slice(-shift * span.dilation), slice(shift * span.dilation, None)
            magnitudes = np.maximum(magnitudes[along(axis, near)], magnitudes[along(axis, far)])
            covered += shift
    return magnitudes[blocks.outputs_in_patch(block)]
