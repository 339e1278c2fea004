"""What the planner and the engine ask of an algorithm."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.blocking import Cost, choose_box
from tfconv.engines.cpu.boxes import grid, round_up
from tfconv.engines.cpu.codegen import Routine
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.cpu.patch import Patch, Spread
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.expression import Afterwards

# A task's tables: those of its plan, and then those that depend on the exact sizes.
PARAMETERS, BOXES, X, Y = range(4)
OWN_FILTER_BYTES = 2 << 20  # up to here, each thread may pack a fed filter for itself


class Algorithm(abc.ABC):
    """One way to do correlations of about one size.

    Its tasks are the boxes of a grid over `extents`: the output's axes, and then channel axes of
    the algorithm's choosing. Making one is cheap, so that many can be compared by `cycles`; only
    the winner is `blocked`, after which it does not change.
    """

    name: str
    extents: tuple[int, ...]
    granules: tuple[int, ...]
    spill = 0.1
    # Set by `blocked`: the size of a task, and the cycles of all of them.
    box: tuple[int, ...]
    work: float

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        self.correlation = correlation
        self.machine = machine
        self.rank = len(correlation.axes)
        self.itemsize = correlation.compute.itemsize

    @abc.abstractmethod
    def cost(self, box: Sequence[int]) -> Cost: ...

    @abc.abstractmethod
    def lay_out(self) -> None:
        """Given `box`, make the routines, the tables and the layout of the scratch."""

    @property
    def cycles(self) -> float:
        """The estimated work, before any blocking."""
        return self.cost(self.extents).cycles

    def blocked(self, threads: int) -> Self:
        plan = copy.copy(self)
        plan.box, plan.work = self._choose_box(threads)
        plan.lay_out()
        return plan

    def _choose_box(self, threads: int) -> tuple[tuple[int, ...], float]:
        return self._search(self.extents, threads)

    def _search(self, extents: Sequence[int], threads: int) -> tuple[tuple[int, ...], float]:
        spatial = range(1, self.rank)
        return choose_box(extents, self.granules, self.cost, threads, self.spill, spatial)

    def extents_for(self, exact: Correlation) -> tuple[int, ...]:
        return exact.positions + self.extents[self.rank :]

    def x_cycles(
        self, spreads: Sequence[Spread], box: Sequence[int], channels: int, *, planar: bool
    ) -> tuple[float, int]:
        """The cycles to gather a box's patch of x, and the patch's bytes."""
        c = self.correlation
        cells = [s.bands * s.cells(count) for s, count in zip(spreads, box, strict=False)]
        steps = c.x_channel_step, c.axes[-1].x_step * spreads[-1].step
        return self._transfer(cells, channels, c.groups * c.inputs, steps, planar=planar)

    def y_cycles(self, box: Sequence[int], channels: int, *, planar: bool) -> tuple[float, int]:
        """The same for a patch of y, in either direction."""
        c = self.correlation
        steps = c.y_channel_step, c.axes[-1].y_step
        return self._transfer(
            box[: self.rank], channels, c.groups * c.outputs, steps, planar=planar
        )

    def _transfer(
        self, cells: Sequence[int], channels: int, all_channels: int, steps: tuple[int, int],
        *, planar: bool,
    ) -> tuple[float, int]:  # fmt: skip
        """`steps` are the array's, between channels and between pixels."""
        itemsize, pixels = self.itemsize, cells[-1]
        along, across = steps[::-1] if planar else steps
        run, runs = (pixels, channels) if planar else (channels, pixels)
        if along == 1 and (run > 1 or across == 1):
            row = runs * (3 + run * itemsize / self.machine.vector_bytes)
        elif across == 1 and min(run, runs) >= 4:
            row = 0.6 * run * runs
        else:
            row = 1.3 * run * runs
        # The array is in a far cache at best, where each break in a stream costs a wait.
        if steps[0] == 1:
            # The groups of a task take turns on the same lines.
            share = 1 if self.correlation.groups == 1 else 0.3
            breaks = share * pixels if channels < all_channels else 3
        else:
            breaks = channels * (0.3 if pixels >= self.correlation.axes[-1].positions else 1)
        row += channels * pixels * itemsize / 9 + 35 * breaks
        return 100 + math.prod(cells[:-1]) * (40 + row), math.prod(cells) * channels * itemsize


class Boxes(NamedTuple):
    """A grid over y's axes, then over groups of its channels, then over the channels in one."""

    extents: tuple[int, ...]
    box: tuple[int, ...]
    slowest: int


class Forward(Algorithm):
    """Computes y from x and a packed filter."""

    packing: Packing

    @property
    def sections(self) -> Sequence[tuple[int, Packing]]:
        """The parts of the filter that are packed at a time, each with its offset in bytes."""
        return [(0, self.packing)]

    @abc.abstractmethod
    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage: ...

    def absorb(self, stage: Stage, afterwards: Afterwards) -> Stage | None:
        """This algorithm's stage with an epilogue in its tiles, if they store straight into y."""
        return None

    def boxes_of_y(self, exact: Correlation) -> Boxes | None:
        """What each task writes, unless tasks overlap. This is for boxes of groups and outputs."""
        *counts, groups, outputs = self.box
        if outputs < exact.outputs:
            return Boxes(self.extents_for(exact), self.box, -1)
        return self._channel_runs(exact, counts, groups * outputs)

    def _channel_runs(self, exact: Correlation, counts: Sequence[int], channels: int) -> Boxes:
        return Boxes((*exact.positions, 1, exact.groups * exact.outputs), (*counts, 1, channels), 0)


class PanelForward(Forward):
    """Takes a patch of x to a patch of results, for some panels of the filter."""

    # Set by `lay_out`.
    routine: Routine
    parameters: Table
    scratch: Arena
    patch: Patch
    results: Patch

    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        # Neighbouring tasks go to one thread, which so keeps to its own part of the filter.
        boxes, tasks = grid(self.extents_for(exact), self.box, slowest=-1)
        tables = Table.of(
            [self.parameters, boxes, self.patch.of_x(exact), self.results.of_y(exact)]
        )
        return Stage(self.routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


class Stages(NamedTuple):
    stages: list[Stage]
    workspace_bytes: int


class FilterGradient(Algorithm):
    """Computes w from x and y."""

    @property
    def part_bytes(self) -> int:
        """About how much a sum over some of the boxes takes up."""
        c = self.correlation
        return c.groups * c.terms * c.outputs * self.itemsize

    @property
    def cycles(self) -> float:
        """With the cheaper way to share the work: by parts, or by channels, however unevenly."""
        alone, threads = super().cycles, self.machine.nominal_threads
        idling = alone * (threads * self._share(threads) / self.extents[-1] - 1)
        return alone + min(idling, self._adding_cycles(threads))

    def _share(self, threads: int) -> int:
        return round_up(-(-self.extents[-1] // threads), self.granules[-1])

    def _adding_cycles(self, threads: int) -> float:
        return threads * self.part_bytes / 4 if threads > 1 else 0

    def _choose_box(self, threads: int) -> tuple[tuple[int, ...], float]:
        """Threads that share the boxes need a part each, so a large filter is shared instead."""
        box, work = super()._choose_box(threads)
        *others, channels = self.extents
        share, adding = self._share(threads), self._adding_cycles(threads)
        if adding < 0.03 * work or share >= channels:
            return box, work
        narrow, each = self._search((*others, share), 1)
        shared = each * channels / share
        return (narrow, shared) if each * threads < work + adding else (box, work)

    @abc.abstractmethod
    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages: ...
