"""Writers that use the FFT, and fall back on a direct kernel for what its guard refuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Phase
from tfconv.engines.cpu.fourier import forward, gradient
from tfconv.engines.cpu.fourier.blocks import Blocks
from tfconv.engines.cpu.packing import Filter
from tfconv.engines.cpu.work import Writer

Parts = Sequence[tuple[Phase, Blocks]]


class Prepared(NamedTuple):
    weights: np.ndarray  # for what is computed directly
    filters: list[forward.Filter]

    @property
    def nbytes(self) -> int:
        return sum(w.spectra.nbytes for w in self.filters if w.spectra is not None)


def _what_matters(parts: Parts) -> tuple[object, ...]:
    return tuple((Filter.of(p.correlation), p.w_offset, *b.reaches, *b.lengths) for p, b in parts)


@attrs.frozen
class TransformFilter:
    parts: Parts = attrs.field(eq=_what_matters)

    def __call__(self, weights: np.ndarray, /) -> Prepared:
        flat = weights.reshape(-1)
        return Prepared(
            flat, [forward.transform_filter(b, flat[p.w_offset :]) for p, b in self.parts]
        )


def correlator(
    parts: Parts, threads: int, gain: float, direct: Callable[[Phase], Writer]
) -> Writer:
    """`gain` is how many times longer the direct algorithm is expected to take."""

    def write(x: np.ndarray, prepared: Prepared, y: np.ndarray) -> None:
        weights, filters = prepared
        for (phase, blocks), w in zip(parts, filters, strict=True):
            flat_y = y.reshape(-1)[phase.y_offset :]
            for refused in forward.correlate(blocks, x.reshape(-1), w, flat_y, threads, gain):
                direct(refused._replace(w_offset=phase.w_offset))(x, weights, flat_y)

    return write


def differentiator(
    phase: Phase, blocks: Blocks, threads: int, direct: Callable[[], Writer]
) -> Writer:
    def write(x: np.ndarray, dy: np.ndarray, dw: np.ndarray) -> None:
        dw.fill(0)
        flat = x.reshape(-1), dy.reshape(-1), dw.reshape(-1)[phase.w_offset :]
        if not gradient.filter_gradient(blocks, *flat, threads):
            direct()(x, dy, dw)

    return write
