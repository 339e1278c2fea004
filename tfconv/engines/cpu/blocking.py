"""Cutting a problem into tasks that fit the caches and keep the threads busy."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tfconv.engines.cpu.machine import Machine

PARALLEL_CYCLES = 20_000  # below this, handing work to another core costs more than it saves
TASK_CYCLES = 400  # to fetch a task, read its parameters and locate its box


class Cost(NamedTuple):
    """What one task takes."""

    cycles: float
    # Its working set, in units of what stays in the level-2 cache beside the streams in and out.
    footprint: float = 0.0

    @classmethod
    def of(cls, machine: Machine, cycles: float, working_bytes: float) -> Cost:
        return cls(cycles + TASK_CYCLES, working_bytes / (0.5 * machine.l2_bytes))


class _Cut(NamedTuple):
    box: tuple[int, ...]
    tasks: int
    work: float
    makespan: float
    footprint: float


def choose_box(
    extents: Sequence[int], granules: Sequence[int], cost: Callable[[Sequence[int]], Cost],
    threads: int, spill: float = 0.1, within_first: Container[int] = (),
) -> tuple[tuple[int, ...], float]:  # fmt: skip
    """The box with the shortest run, and the cycles that all its tasks take together.

    Starting from the whole, it keeps cutting the axis on which more tasks cost the least extra
    work. Each cache's worth of overflow slows a task by the share `spill`. The axes
    `within_first` stay whole until the first is down to 1: their cuts cost halos and save no more.
    """
    units = [-(-extent // granule) for extent, granule in zip(extents, granules, strict=True)]

    if cost(extents).cycles < PARALLEL_CYCLES:
        threads = 1

    def assess(box: tuple[int, ...]) -> _Cut:
        cycles, footprint = cost(box)
        cycles *= 1 + spill * max(footprint - 1, 0)
        tasks = math.prod([-(-extent // size) for extent, size in zip(extents, box, strict=True)])
        size = math.prod([-(-size // granule) for size, granule in zip(box, granules, strict=True)])
        mean = cycles * math.prod(units) / (tasks * size)
        makespan = tasks * mean
        if threads > 1:
            # Cores run at uneven speeds, so a part of one task's time is lost at the end.
            makespan = mean * (math.ceil(tasks / threads) + 0.08) + (cycles - mean) / 2
        return _Cut(box, tasks, tasks * mean, makespan, footprint)

    def cut_along(cut: _Cut, axis: int) -> _Cut:
        whole, size = units[axis], -(-cut.box[axis] // granules[axis])
        growth = max(math.sqrt(min(cut.footprint, 256)) / 2, 1.35)
        size = min(-(-whole // int(-(-whole // size) * growth + 0.7)), size - 1)
        return assess((*cut.box[:axis], size * granules[axis], *cut.box[axis + 1 :]))

    best = current = assess(tuple(extents))
    while current.work <= best.makespan * threads or current.footprint > 4:
        options = [
            cut_along(current, axis)
            for axis, size in enumerate(current.box)
            if size > granules[axis] and not (axis in within_first and current.box[0] > 1)
        ]
        if not options:
            break
        last = current
        current = min(options, key=lambda c: math.log(c.work / last.work, c.tasks / last.tasks))
        if current.makespan < best.makespan:
            best = current
    return best.box, best.work
