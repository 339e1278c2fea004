"""What all convolution kernels share: where a window's cells lie, and where sums go."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfconv.engines.correlation import Phase, Span
from tfconv.engines.cuda.kernels import functions, moves, reductions
from tfconv.engines.cuda.source import Array, Index, Mask, Source, Value, dot, strided
from tfconv.engines.cuda.work import Work
from tfconv.ops.expression import Expression


def window_cell(
    k: Source, axes: Sequence[Span], positions: Sequence[Value], taps: Sequence[Index],
    flat: Value | None = None,
) -> tuple[Index, Mask]:  # fmt: skip
    """The offset in x of the cell that these taps read, and whether it is not padding.

    If the positions were unravelled from `flat`, that spares divisions.
    """
    is_inside: Mask = True
    for axis, position, tap in zip(axes, positions, taps, strict=True):
        last = (axis.positions - 1) * axis.stride + (axis.taps - 1) * axis.dilation - axis.before
        k.reaches(last + axis.stride + 2 * abs(axis.before))
        if axis.before > 0 or last >= axis.extent:
            cell = position * axis.stride - axis.before + tap * axis.dilation
            is_inside &= cell.is_within(axis.extent)
    # Apart, so that the compiler can keep the first out of a loop over the second.
    steps, counts = [a.stride * a.x_step for a in axes], [a.positions for a in axes]
    start = dot(positions, steps) if flat is None else strided(flat, counts, steps)
    start -= sum(a.before * a.x_step for a in axes)
    return start + dot(taps, [a.dilation * a.x_step for a in axes]), is_inside


class Output(NamedTuple):
    """The result of a forward pass or an input gradient, behind its epilogue."""

    work: Work
    epilogue: Expression | None
    channels_first: bool

    def store(self, k: Source, offset: Index, channel: Value, total: Value, live: Value) -> None:
        (result,), others = self.work.results, self.work.operands[2:]
        if self.epilogue:
            # Stride phases that lie side by side count their channels on past the last.
            channels = result.shape[1 if self.channels_first else -1]
            inputs = [total.to(result.dtype)]
            for array in others:
                if array.cells == result.cells:
                    inputs.append(k.load(array, offset, live))
                else:
                    inputs.append(k.load(array, channel % channels if array.cells > 1 else 0))
            (total,) = functions.evaluate(self.epilogue, inputs)
        k.store(result, offset, total, live)


@contextlib.contextmanager
def partial_filters(work: Work, phase: Phase, parts: int) -> Iterator[Array]:
    """The block fills this with `parts` filters, whose sum is the gradient."""
    (result,), problem = work.results, phase.correlation
    target = result if parts == 1 else work.scratch(problem.compute, parts, result.cells)
    if problem.groups * problem.terms * problem.outputs < result.cells:
        moves.clear(work, target)  # for the taps that meet only padding
    yield target
    if parts > 1:
        reductions.reduce(work, "sum", [0], [target], result)
