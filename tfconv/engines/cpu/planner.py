"""Choosing an algorithm by its cost model. Nothing is timed, so a choice is always the same.

All that affects a result's bits is settled without looking at the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import attrs

from tfconv.engines.correlation import Correlation, Phase, Span, with_rows_as_inputs
from tfconv.engines.cpu.algorithms import depthwise, folding, tiling, winograd_gradient
from tfconv.engines.cpu.algorithms.base import Algorithm, FilterGradient, Forward
from tfconv.engines.cpu.algorithms.direct import Direct
from tfconv.engines.cpu.algorithms.direct_gradient import DirectGradient
from tfconv.engines.cpu.algorithms.rows import Rows, RowsGradient
from tfconv.engines.cpu.algorithms.winograd import Winograd
from tfconv.engines.cpu.blocking import PARALLEL_CYCLES
from tfconv.engines.cpu.fourier.blocks import FEWEST_TAPS
from tfconv.engines.cpu.fourier.forward import ForwardBlocks
from tfconv.engines.cpu.fourier.gradient import GradientBlocks
from tfconv.engines.cpu.job import Team
from tfconv.engines.cpu.machine import Machine

_LEAST_FFT_GAIN = 1.1  # on some data its guard takes further transforms
_MOST_THIN_INPUTS = 7


class Fft(NamedTuple):
    blocks: list[ForwardBlocks]
    gain: float  # over the best other algorithm


@attrs.frozen(cache_hash=True)
class Planner:
    team: Team
    direct_only: bool
    cold_filter: bool = attrs.field(default=False, kw_only=True)

    def forward(self, exact: Correlation, *, constant_filter: bool) -> Forward:
        best = _best_forward(self, _typical(exact), constant_filter)
        return cast(Forward, _blocked(best, self.team.threads))

    def gradient(self, exact: Correlation) -> FilterGradient:
        best = _best_gradient(self, _typical(exact))
        return cast(FilterGradient, _blocked(best, self.team.machine.nominal_threads))

    def strips(self, phase: Phase, *, constant_filter: bool) -> list[Phase]:
        """Few inputs fill no vector of Winograd's, but a row of their window can."""
        c = phase.correlation
        is_thin = 1 < c.inputs <= _MOST_THIN_INPUTS
        if is_thin and self._may_transform(c) and (strips := with_rows_as_inputs(phase)):
            apart = [strip.correlation for strip in strips]
            costs = [self._cycles(each, constant_filter=constant_filter) for each in (apart, [c])]
            if costs[0] + len(strips) * PARALLEL_CYCLES < costs[1]:
                return strips
        return [phase]

    def folded(
        self, transposed: Correlation, phases: Sequence[Correlation], *, constant_filter: bool
    ) -> Forward | None:
        """One plan for a whole input gradient, if that beats a plan for each of its phases."""
        if not folding.applies(transposed):
            return None
        whole = folding.Folding(transposed, self.team.machine)
        if whole.cycles >= self._cycles(phases, constant_filter=constant_filter):
            return None
        return whole.blocked(self.team.threads)

    def forward_fft(self, phases: Sequence[Correlation], *, constant_filter: bool) -> Fft | None:
        """The FFT's blocks for each phase, if that is the fastest way."""
        if not phases or not all(map(self._suits_fft, phases)):
            return None
        blocks = [_forward_blocks(phase, self.team.machine, constant_filter) for phase in phases]
        gain = self._cycles(phases, constant_filter=constant_filter) / sum(b.work for b in blocks)
        return Fft(blocks, gain) if gain > _LEAST_FFT_GAIN else None

    def gradient_fft(self, exact: Correlation) -> GradientBlocks | None:
        if not self._suits_fft(exact):
            return None
        blocks = GradientBlocks(exact, self.team.machine).blocked(self.team.machine.nominal_threads)
        gain = _best_gradient(self, _typical(exact)).cycles / blocks.cycles
        return blocks if gain > _LEAST_FFT_GAIN else None

    def _cycles(self, phases: Sequence[Correlation], *, constant_filter: bool) -> float:
        return sum(_best_forward(self, _typical(phase), constant_filter).cycles for phase in phases)

    def _suits_fft(self, c: Correlation) -> bool:
        return self._may_transform(c) and c.taps >= FEWEST_TAPS

    def _may_transform(self, c: Correlation) -> bool:
        return not self.direct_only and c.compute.kind == "f"

    def forward_candidates(self, c: Correlation, *, constant_filter: bool) -> Iterator[Forward]:
        machine = self.team.machine
        yield Direct(c, machine, strict=self.direct_only)
        if self._suits_rows(c):
            yield Rows(c, machine)
        if c.inputs >= 4 and c.outputs <= 2.5 * machine.lanes(c.compute):
            yield Direct(c, machine, strict=self.direct_only, dots=True)
        if depthwise.applies(c, machine):
            yield depthwise.Depthwise(c, machine)
        if self._may_transform(c):
            options = {"constant_filter": constant_filter, "cold_filter": self.cold_filter}
            for tiles in tiling.promising(c, cold_filter=self.cold_filter):
                yield Winograd(c, machine, tiles, **options)
                if not constant_filter and c.groups == 1:
                    yield Winograd(c, machine, tiles, **options, in_sections=True)

    def gradient_candidates(self, c: Correlation) -> Iterator[FilterGradient]:
        machine = self.team.machine
        yield DirectGradient(c, machine, strict=self.direct_only)
        if self._suits_rows(c):
            yield RowsGradient(c, machine)
        if depthwise.applies(c, machine):
            yield depthwise.DepthwiseGradient(c, machine)
        if self._may_transform(c) and winograd_gradient.applies(c):
            for tiles in tiling.promising(c):
                yield winograd_gradient.WinogradGradient(c, machine, tiles)

    def _suits_rows(self, c: Correlation) -> bool:
        if c.y_channel_step != 1 and c.axes[-1].y_step == 1 and c.terms <= 512:
            return True  # rows of a channels-first result need no transposing
        return c.outputs <= 2.5 * self.team.machine.lanes(c.compute)


@functools.lru_cache(maxsize=512)
def _best_forward(planner: Planner, typical: Correlation, constant_filter: bool) -> Forward:
    candidates = planner.forward_candidates(typical, constant_filter=constant_filter)
    return min(candidates, key=lambda algorithm: algorithm.cycles)


@functools.lru_cache(maxsize=512)
def _best_gradient(planner: Planner, typical: Correlation) -> FilterGradient:
    return min(planner.gradient_candidates(typical), key=lambda algorithm: algorithm.cycles)


@functools.lru_cache(maxsize=512)
def _blocked(algorithm: Algorithm, threads: int) -> Algorithm:
    return algorithm.blocked(threads)


@functools.lru_cache(maxsize=16)
def _forward_blocks(exact: Correlation, machine: Machine, constant_filter: bool) -> ForwardBlocks:
    blocks = ForwardBlocks(exact, machine, constant_filter=constant_filter)
    return blocks.blocked(machine.nominal_threads)


def _typical(correlation: Correlation) -> Correlation:
    """The stand-in for all correlations of about this size, which share one plan.

    It is the same problem with a longer interior, so all that holds at its borders holds at theirs.
    Of each step in x and y, only whether it is 1 stays.
    """
    return correlation._replace(
        axes=tuple([_lengthened(axis) for axis in correlation.axes]),
        x_channel_step=correlation.x_channel_step == 1,
        y_channel_step=correlation.y_channel_step == 1,
    )


def _lengthened(axis: Span) -> Span:
    """With a long output's extent rounded up to its four leading bits."""
    extent, positions, taps, stride, dilation, before, x_step, y_step, w_step = axis
    cropped = max(-1 - before, 0)  # one cell is enough to show that x starts before the windows do
    is_long = min(positions, (extent - cropped) // stride) > max(32, taps) * dilation
    added = -positions % (1 << positions.bit_length() - 4) if is_long else 0
    return Span(
        max(extent - cropped, 0) + added * stride, positions + added, taps, stride, dilation,
        before + cropped, x_step == 1, y_step == 1, w_step,
    )  # fmt: skip
