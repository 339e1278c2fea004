"""Choosing an algorithm by its cost model. Nothing is timed, so a choice is always the same.

All that affects a result's bits is settled without looking at the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tfconv.engines.cpu.algorithms.base import FilterGradient, Forward
from tfconv.engines.cpu.algorithms.direct import Direct, DirectGradient
from tfconv.engines.cpu.algorithms.partials import planning_threads
from tfconv.engines.cpu.algorithms.rows import Rows, RowsGradient
from tfconv.engines.cpu.algorithms import depthwise
from tfconv.engines.cpu.correlation import Correlation, Span
from tfconv.engines.cpu.machine import Machine


def forward_candidates(
    correlation: Correlation, machine: Machine, *, direct_only: bool, constant_filter: bool
) -> Iterator[Forward]:
    yield Direct(correlation, machine)
    if _has_few_channels(correlation, machine):
        yield Rows(correlation, machine)
    if depthwise.applies(correlation, machine):
        yield depthwise.Depthwise(correlation, machine)


def gradient_candidates(
    correlation: Correlation, machine: Machine, *, direct_only: bool
) -> Iterator[FilterGradient]:
    yield DirectGradient(correlation, machine)
    if _has_few_channels(correlation, machine):
        yield RowsGradient(correlation, machine)
    if depthwise.applies(correlation, machine):
        yield depthwise.DepthwiseGradient(correlation, machine)


def _has_few_channels(correlation: Correlation, machine: Machine) -> bool:
    return correlation.outputs <= 1.5 * machine.lanes(correlation.compute)


@functools.lru_cache(maxsize=512)
def plan_forward(
    typical: Correlation, machine: Machine, threads: int, *, direct_only: bool, constant_filter: bool
) -> Forward:
    candidates = forward_candidates(
        typical, machine, direct_only=direct_only, constant_filter=constant_filter
    )
    return min(candidates, key=lambda algorithm: algorithm.cycles).blocked(threads)


@functools.lru_cache(maxsize=512)
def plan_gradient(typical: Correlation, machine: Machine, *, direct_only: bool) -> FilterGradient:
    candidates = gradient_candidates(typical, machine, direct_only=direct_only)
    return min(candidates, key=lambda algorithm: algorithm.cycles).blocked(planning_threads(machine))


def typical(correlation: Correlation) -> Correlation:
    """The stand-in for all correlations of about this size, which share one plan.

    Long extents keep their four leading bits. Of the steps in x and y, only whether they are 1 stays.
    """
    axes = [
        Span(
            _coarse(a.extent), _coarse(a.positions), a.taps, a.stride, a.dilation, a.before,
            a.x_step == 1, a.y_step == 1, a.w_step,
        )
        for a in correlation.axes
    ]  # fmt: skip
    return correlation._replace(
        axes=tuple(axes),
        x_channel_step=correlation.x_channel_step == 1,
        y_channel_step=correlation.y_channel_step == 1,
    )


def _coarse(extent: int) -> int:
    unit = 1 << extent.bit_length() - 4 if extent > 256 else 1
    return -(-extent // unit) * unit
