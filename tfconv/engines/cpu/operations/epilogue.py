"""Applying a convolution's epilogue: in its tiles, to each task's box, or to the whole result."""

from __future__ import annotations

import math

from tfconv.engines.correlation import Phase
from tfconv.engines.cpu.algorithms.base import Forward
from tfconv.engines.cpu.job import Stage
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.operations import elementwise, strided
from tfconv.engines.cpu.routines.expression import Afterwards, operations
from tfconv.engines.views import View
from tfconv.ops.geometry import Convolution

_MOST_IN_TILE = 8  # operations: a tile repeats them for each of its registers


class Epilogue:
    def __init__(self, convolution: Convolution, machine: Machine) -> None:
        assert convolution.epilogue
        self._expression, self._machine = convolution.epilogue, machine
        self._shape = convolution.result_shape
        self._channels = self._shape[1 if convolution.geometry.channels_first else -1]
        self.operands = 2 + len(convolution.epilogue_shapes)
        # The number, the shape and the itemsize of each array that the expression reads or writes.
        result = (self.operands, self._shape, convolution.dtype.itemsize)
        sizes = [dtype.itemsize for dtype in self._expression.inputs[1:]]
        others = zip(range(2, self.operands), convolution.epilogue_shapes, sizes, strict=True)
        self._arrays = [result, *others, result]

    def for_whole(self) -> Stage:
        views = [View.broadcast(*array, len(self._shape)) for array in self._arrays]
        return elementwise.stage(self._expression, self._shape, views, self._machine)

    def into(self, stage: Stage, phase: Phase, plan: Forward) -> Stage | None:
        """The plan's stage, applying the epilogue in its tiles or else to each box in turn."""
        c = phase.correlation
        if c.groups * c.outputs != self._channels:  # phases have been merged into more channels
            return None
        if c.y_channel_step == 1 and operations(self._expression) <= _MOST_IN_TILE:
            kinds = tuple(
                "full" if shape == self._shape else "channel" if math.prod(shape) > 1 else "scalar"
                for _, shape, _ in self._arrays[1:-1]
            )
            if absorbed := plan.absorb(stage, Afterwards(self._expression, kinds)):
                return absorbed
        boxwise = self._for_boxes(phase, plan)
        return boxwise and stage._replace(epilogue=boxwise)

    def _for_boxes(self, phase: Phase, plan: Forward) -> Stage | None:
        """A stage whose every task has the same box as the plan's, if vectors fit that box."""
        c, boxes = phase.correlation, plan.boxes_of_y(phase.correlation)
        along_channels = c.y_channel_step == 1 and self._channels > 1
        if not boxes or not (along_channels or c.axes[-1].y_step == 1):
            return None
        by_channel = [boxes.extents[-1], 1]
        views = []
        for number, shape, itemsize in self._arrays:
            offset = 0
            steps = [0] * len(c.axes) + (by_channel if math.prod(shape) > 1 else [0, 0])
            if shape == self._shape:
                offset = phase.y_offset
                steps = [a.y_step for a in c.axes] + [n * c.y_channel_step for n in by_channel]
            views.append(View(number, offset * itemsize, [step * itemsize for step in steps]))
        inner = (-3, -1) if along_channels else (-1, -3)
        block = elementwise.Map.of(self._expression, views, inner[1], self._machine)
        cycles = elementwise.cycles_per_cell(self._expression)
        return strided.stage(block, inner, boxes.extents, boxes.box, views, cycles, boxes.slowest)
