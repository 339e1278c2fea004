"""The filter gradient by block FFT. It is checked afterwards, against what each tap really sums."""

from __future__ import annotations

import numpy as np

from tfconv.engines.cpu.fourier.blocks import Block, Blocks, select
from tfconv.engines.cpu.fourier.crew import in_order
from tfconv.engines.cpu.fourier.forward import is_moderate

# The transforms err by a few roundings of float64 times the product of the operands' norms. That is
# within the result's own rounding where a tap's sum of |x * dy| is at least this share of it.
_LEAST_SHARE = {2: 1e-9, 4: 1e-9, 8: 1e-2}


def filter_gradient(
    blocks: Blocks, flat_x: np.ndarray, flat_dy: np.ndarray, flat_dw: np.ndarray, threads: int
) -> bool:
    """Write dw, or return False if it must be computed directly instead."""
    x, dy, dw = blocks.view_x(flat_x), blocks.view_y(flat_dy), blocks.view_w(flat_dw)
    with np.errstate(all="ignore"):
        found = _correlate(blocks, x, dy, threads, absolute=False)
        if found is None:
            return False
        sums, norms = found
        least = _LEAST_SHARE[dw.itemsize] * norms
        # A sum's own size is a free lower bound, and is often enough.
        if np.any(np.abs(sums) < least):
            found = _correlate(blocks, x, dy, threads, absolute=True)
            if found is None or np.any(found[0] < least):
                return False
        dw[...] = sums
    return True


def _correlate(
    blocks: Blocks, x: np.ndarray, dy: np.ndarray, threads: int, *, absolute: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each tap's sum and the sum of the products of the blocks' norms, or None for extreme data."""
    c, rank = blocks.correlation, len(blocks.reaches)
    spatial = tuple(range(-rank, 0))
    tapless = tuple(axis for axis in spatial if axis not in blocks.axes)

    def work(block: Block) -> tuple[slice, np.ndarray, np.ndarray] | None:
        with np.errstate(all="ignore"):
            patch = blocks.patch(x, block)
            spread = np.zeros((len(patch), c.outputs, *patch.shape[2:]))
            spread[blocks.outputs_in_patch(block)] = dy[select(block)]
            pair = (patch[:, :, None], spread[:, None])
            if absolute:
                pair = (np.abs(pair[0]), np.abs(pair[1]))
            if not all(is_moderate(np.abs(side).max(spatial)) for side in pair):
                return None
            x_norms, dy_norms = (np.sqrt(np.square(s).sum(spatial, keepdims=True)) for s in pair)
            product = blocks.spectrum(pair[0]) * blocks.spectrum(pair[1]).conj()
            sums = blocks.inverse(product.sum(tapless, keepdims=True), blocks.taps_in_patch)
            return select(block)[0], sums, x_norms * dy_norms

    channels = (c.groups, c.inputs, c.outputs)
    sums, norms = np.zeros((*channels, *(a.taps for a in c.axes))), np.zeros(channels + (1,) * rank)
    for share in in_order(work, blocks, threads):
        if share is None:
            return None
        sums[share[0]] += share[1]
        norms[share[0]] += share[2]
    return sums, norms
