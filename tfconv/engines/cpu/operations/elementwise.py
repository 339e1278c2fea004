"""A fused expression as one loop."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from tfconv.engines.correlation import DOUBLE, SINGLE
from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine
from tfconv.engines.cpu.job import Stage
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.operations import strided
from tfconv.engines.cpu.routines.expression import evaluate, operations, stored
from tfconv.engines.views import View, coalesced
from tfconv.ops.expression import Expression


def cycles_per_cell(expression: Expression) -> float:
    return (operations(expression) / 2 + 2 * (len(expression.inputs) + len(expression.results))) / 8


def stage(
    expression: Expression, shape: Sequence[int], views: Sequence[View], machine: Machine
) -> Stage:
    """`views` are those of the inputs and then of the results, which are dense."""
    extents, views = coalesced(shape, views)
    box = strided.contiguous_box(extents, range(len(extents))[::-1])
    block = Map.of(expression, views, -1, machine)
    return strided.stage(block, (-2, -1), extents, box, views, cycles_per_cell(expression))


@attrs.frozen(cache_hash=True)
class Map(Routine):
    """An expression over rows of cells. A result may overwrite an input that it matches."""

    expression: Expression
    varies: tuple[bool, ...]  # for each input, whether it does along a row
    lanes: int

    @classmethod
    def of(cls, expression: Expression, views: Sequence[View], axis: int, machine: Machine) -> Map:
        dtypes = {*expression.inputs, *(term.dtype for term in expression.terms)}
        varies = tuple(view.steps[axis] != 0 for view in views[: len(expression.inputs)])
        return cls(expression, varies, machine.lanes(DOUBLE if DOUBLE in dtypes else SINGLE))

    def emit(
        self, k: Function, starts: Pointer, row_steps: Pointer, _: Pointer, rows: Int, columns: Int
    ) -> None:
        e, inputs = self.expression, len(self.expression.inputs)
        dtypes = [*e.inputs, *map(e.dtype_of, e.results)]
        # Short expressions are unrolled and get more loops for leftovers; long ones compile slowly.
        is_short = operations(e) <= 8
        widths = (
            {2 * self.lanes, self.lanes, min(self.lanes, 4), 1} if is_short else {self.lanes, 1}
        )
        with k.loop(rows) as row:
            lines = [
                (starts[view] + row * row_steps[view]).pointer(stored(dtype))
                for view, dtype in enumerate(dtypes)
            ]
            done = k.int(0)
            for lanes in sorted(widths, reverse=True):
                end = columns - (columns - done) % lanes
                with k.when(end > done):
                    fixed = {
                        i: lines[i].broadcast(lanes) for i in range(inputs) if not self.varies[i]
                    }
                    with k.loop(end, start=done, step=lanes) as cell:
                        cells = [
                            fixed[i] if i in fixed else (lines[i] + cell).load(lanes)
                            for i in range(inputs)
                        ]
                        for line, value in zip(lines[inputs:], evaluate(e, cells), strict=True):
                            (line + cell).store(value)
                done = end
