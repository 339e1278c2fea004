"""What the planner and the engine ask of an algorithm."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from tfconv.engines.cpu.blocking import Cost, choose_box
from tfconv.engines.cpu.correlation import Correlation
from tfconv.engines.cpu.job import Operand, Stage
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.cpu.patch import Spread, transfer_cycles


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
        plan.box, plan.work = choose_box(
            self.extents, self.granules, self.cost, threads, self.spill
        )
        plan.lay_out()
        return plan

    def extents_for(self, exact: Correlation) -> tuple[int, ...]:
        return exact.positions + self.extents[self.rank :]

    def x_cycles(
        self, spreads: Sequence[Spread], box: Sequence[int], channels: int, *, planar: bool
    ) -> tuple[float, int]:
        """The cycles to gather a box's patch of x, and the patch's bytes."""
        c = self.correlation
        cells = [s.bands * s.cells(count) for s, count in zip(spreads, box, strict=False)]
        pixel_step = c.axes[-1].x_step * spreads[-1].step
        cycles = transfer_cycles(
            self.machine, c, cells, channels,
            channel_step=c.x_channel_step, pixel_step=pixel_step, planar=planar,
        )  # fmt: skip
        return cycles, math.prod(cells) * channels * c.compute.itemsize

    def y_cycles(self, box: Sequence[int], channels: int, *, planar: bool) -> tuple[float, int]:
        """The same for a patch of y, in either direction."""
        c, cells = self.correlation, box[: self.rank]
        cycles = transfer_cycles(
            self.machine, c, cells, channels,
            channel_step=c.y_channel_step, pixel_step=c.axes[-1].y_step, planar=planar,
        )  # fmt: skip
        return cycles, math.prod(cells) * channels * c.compute.itemsize


class Forward(Algorithm):
    """Computes y from x and a packed filter."""

    packing: Packing

    @abc.abstractmethod
    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage: ...


class Stages(NamedTuple):
    stages: list[Stage]
    workspace_bytes: int


class FilterGradient(Algorithm):
    """Computes w from x and y."""

    @abc.abstractmethod
    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages: ...
