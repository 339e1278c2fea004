"""Writers that use the FFT, and fall back on a direct kernel for what its guards refuse."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import DOUBLE, Phase, halves
from tfconv.engines.cpu.fourier import spectra
from tfconv.engines.cpu.fourier.blocks import Blocks
from tfconv.engines.cpu.fourier.forward import ForwardBlocks
from tfconv.engines.cpu.fourier.gradient import GradientBlocks
from tfconv.engines.cpu.job import Team
from tfconv.engines.cpu.memory import allocator
from tfconv.engines.cpu.packing import Filter
from tfconv.engines.cpu.work import Work, Writer

Parts = Sequence[tuple[Phase, ForwardBlocks]]

# The transforms err by a few roundings of float64 times the product of the operands' norms. That is
# within a gradient's own rounding where a tap's sum of |x * dy| is at least this share of it.
_LEAST_SHARE, _LEAST_SHARE_IN_DOUBLES = 1e-9, 1e-2
_FEW_PRODUCTS = 3e7  # fewer take less time to sum than to plan for


def _view(weights: np.ndarray, phase: Phase) -> np.ndarray:
    """A phase's part of a filter, as [group, input, output, taps...]."""
    w = Filter.of(phase.correlation)
    steps = (w.group_step, w.input_step, w.output_step, *w.tap_steps)
    return np.lib.stride_tricks.as_strided(
        weights.reshape(-1)[phase.w_offset :],
        (w.groups, w.inputs, w.outputs, *w.taps),
        [step * weights.itemsize for step in steps],
    )


class Prepared(NamedTuple):
    weights: np.ndarray  # for what is computed directly
    spectra: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.spectra.nbytes


def _starts(parts: Parts) -> list[int]:
    """Of each part's spectra, and then their end."""
    return [0, *itertools.accumulate(spectra.size(blocks) for _, blocks in parts)]


def _what_matters(parts: Parts) -> tuple[object, ...]:
    return tuple((Filter.of(p.correlation), p.w_offset, *b.reaches, *b.lengths) for p, b in parts)


@attrs.frozen
class TransformFilter:
    parts: Parts = attrs.field(eq=_what_matters)
    run: Callable[[np.ndarray], tuple[np.ndarray, ...]] = attrs.field(eq=False)

    @classmethod
    def of(cls, parts: Parts, team: Team) -> TransformFilter:
        *starts, size = _starts(parts)
        stages = [spectra.stage(*part, start) for part, start in zip(parts, starts, strict=True)]
        return cls(parts, Work("", stages, 1).kernel(team, allocator((size,), DOUBLE)).run)

    def __call__(self, weights: np.ndarray, /) -> Prepared:
        return Prepared(weights, *self.run(weights))


def correlator(parts: Parts, team: Team, gain: float, direct: Callable[[Phase], Writer]) -> Writer:
    """`gain` is how many times longer the direct algorithm is expected to take."""
    works = [blocks.correlation_work(max(int(gain), 2)) for _, blocks in parts]
    jobs = [
        (*part, start, work.writer(team, results=2), work.stages[0].tasks)
        for part, start, work in zip(parts, _starts(parts), works, strict=False)
    ]

    def write(x: np.ndarray, prepared: Prepared, y: np.ndarray) -> None:
        for phase, blocks, start, run, tasks in jobs:
            flat_y = y.reshape(-1)[phase.y_offset :]
            refusals = np.empty(tasks, np.int64)
            run(x, prepared.spectra[start:], flat_y, refusals)
            for refused in _refused(blocks, refusals) if np.count_nonzero(refusals) else ():
                direct(refused._replace(w_offset=phase.w_offset))(x, prepared.weights, flat_y)

    return write


def _refused(blocks: Blocks, refusals: np.ndarray) -> Iterator[Phase]:
    """The parts of the problem to compute directly. Each has all the groups."""
    c, sizes = blocks.correlation, blocks.box[:-1]
    counts = [-(-extent // size) for extent, size in zip(c.positions, sizes, strict=True)]
    boxes = refusals.reshape(-1, *counts).any(0)
    if boxes.mean() > 0.5:
        yield Phase(c)
        return
    for index in np.argwhere(boxes).tolist():
        axes = zip(index, sizes, c.positions, strict=True)
        yield c.restricted([range(extent)[n * size :][:size] for n, size, extent in axes])


def differentiator(
    phase: Phase, blocks: GradientBlocks, team: Team, direct: Callable[[Phase], Writer]
) -> Writer:
    """The sums are checked afterwards, against what each tap really adds up."""
    c = phase.correlation

    @functools.cache
    def job(is_absolute: bool) -> tuple[Writer, int]:
        work, parts = blocks.gradient_work(is_absolute=is_absolute)
        return work.writer(team), parts

    def summed(x: np.ndarray, dy: np.ndarray, is_absolute: bool) -> tuple[np.ndarray, np.ndarray]:
        run, parts = job(is_absolute)
        run(x, dy, found := np.zeros((parts, c.groups, c.inputs, c.outputs, c.taps + 1)))
        total = found.sum(0)
        return total[..., :-1], total[..., -1:]

    def write(x: np.ndarray, dy: np.ndarray, dw: np.ndarray) -> None:
        dw.fill(0)
        taps = _view(dw, phase)
        with np.errstate(all="ignore"):
            sums, norms = summed(x, dy, False)
            if dw.dtype.kind == "i":  # its caller has seen to it that they round exactly
                taps[...] = np.rint(sums).astype(np.int64).reshape(taps.shape)
                return
            least = norms * (_LEAST_SHARE_IN_DOUBLES if dw.dtype == DOUBLE else _LEAST_SHARE)
            # A sum's own size is a free lower bound, and is often enough.
            is_sound = abs(sums) >= least
            if not is_sound.all() and np.isfinite(least).all():
                is_sound = summed(x, dy, True)[0] >= least
            taps[...] = sums.reshape(taps.shape)
        if not is_sound.all():
            failed = ~is_sound.all((0, 1, 2)).reshape(taps.shape[3:])
            for part in _covering(phase, failed, list(map(range, failed.shape))):
                direct(part)(x, dy, dw)

    return write


def _covering(phase: Phase, failed: np.ndarray, box: Sequence[range]) -> Iterator[Phase]:
    """Parts with all the failed taps in a box. Those are often the few that meet little data."""
    inside = failed[*(slice(cut.start, cut.stop) for cut in box)]
    if not inside.any():
        return
    box = [cut[at.min() : at.max() + 1] for cut, at in zip(box, inside.nonzero(), strict=True)]
    c = (part := phase.with_taps(box)).correlation
    products = math.prod(c.positions) * c.groups * c.terms * c.outputs
    if products < _FEW_PRODUCTS or 2 * inside.sum() > c.taps:
        yield part
    else:
        for half in halves(box):
            yield from _covering(phase, failed, half)
