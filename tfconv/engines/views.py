"""Strided views of a step's arrays, and the ops that are copies between such views."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfconv.engines.correlation import dense_steps
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, known
from tfconv.ops.broadcasting import BroadcastTo
from tfconv.ops.pad import Pad
from tfconv.ops.shaping import Concat, Transpose
from tfconv.ops.slicing import Slice


class View(NamedTuple):
    """Cells of one array, numbered among the operands and then the results.

    The offset and the steps are in bytes.
    """

    array: int
    offset: int
    steps: Sequence[int]

    @classmethod
    def broadcast(cls, array: int, shape: Sequence[int], itemsize: int, rank: int) -> View:
        """A whole array, repeated along its missing axes and those of extent 1."""
        steps = [
            step * (n > 1) for n, step in zip(shape, dense_steps(shape, itemsize), strict=True)
        ]
        return cls(array, 0, [0] * (rank - len(shape)) + steps)

    def cut(self, cells: Sequence[range]) -> View:
        axes = list(zip(cells, self.steps, strict=True))
        offset = self.offset + sum(kept.start * step for kept, step in axes)
        return View(self.array, offset, [kept.step * step * (len(kept) > 1) for kept, step in axes])


def coalesced(shape: Sequence[int], views: Sequence[View]) -> tuple[list[int], list[View]]:
    """The same cells on as few axes as possible, but two at least."""
    extents: list[int] = []
    columns: list[list[int]] = []
    for axis, extent in enumerate(shape):
        steps = [view.steps[axis] for view in views]
        if columns and columns[-1] == [step * extent for step in steps]:
            extents[-1], columns[-1] = extents[-1] * extent, steps
        elif extent != 1:
            extents.append(extent)
            columns.append(steps)
    while len(extents) < 2:
        extents.insert(0, 1)
        columns.insert(0, [0] * len(views))
    return extents, [v._replace(steps=[c[i] for c in columns]) for i, v in enumerate(views)]


class Move(NamedTuple):
    extents: list[int]
    source: View
    target: View


def whole(number: int, spec: Spec, rank: int) -> View:
    return View.broadcast(number, known(spec.shape), spec.dtype.itemsize, rank)


def rearrangement(op: Op, operands: Sequence[Spec], result: Spec) -> Iterator[Move]:
    """The copies that make up an op that only moves cells."""
    shape = known(result.shape)
    source = whole(0, operands[0], len(shape))
    target = whole(len(operands), result, len(shape))
    everything = [range(extent) for extent in shape]

    def move(from_: View, cells: Sequence[range]) -> Move:
        return Move(list(map(len, cells)), from_, target.cut(cells))

    match op:
        case Transpose(permutation):
            yield move(source._replace(steps=[source.steps[a] for a in permutation]), everything)
        case BroadcastTo():
            yield move(source, everything)
        case Slice():
            yield move(source.cut([kept or range(0) for kept in op.ranges(operands)]), everything)
        case Concat(axis):
            stop = 0
            for number, operand in enumerate(operands):
                start, stop = stop, stop + known(operand.shape)[axis]
                cells = [*everything[:axis], range(start, stop), *everything[axis + 1 :]]
                yield move(whole(number, operand, len(shape)), cells)
        case Pad():
            befores = known(operands[1].values or ())[::2]
            kept = [
                range(min(max(before, 0), extent), max(min(before + size, extent), 0))
                for before, size, extent in zip(
                    befores, known(operands[0].shape), shape, strict=True
                )
            ]
            fill = whole(2, operands[2], len(shape))
            yield from (move(fill, cells) for cells in _around(kept, shape) if all(cells))
            if all(kept):
                read = [
                    range(cells.start - b, cells.stop - b)
                    for cells, b in zip(kept, befores, strict=True)
                ]
                yield move(source.cut(read), kept)


def _around(inside: Sequence[range], shape: Sequence[int]) -> Iterator[list[range]]:
    """Boxes that cover what is outside a box."""
    for axis, extent in enumerate(shape):
        for side in (range(inside[axis].start), range(inside[axis].stop, extent)):
            yield [*inside[:axis], side, *map(range, shape[axis + 1 :])]
