"""The region rules: which cells of its operands an op reads for one box of its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

import tfconv as tc
from tfconv.distributed.boxes import Box, overlap, replaced, runs, shifted, sizes, whole
from tfconv.graph.spec import known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import Cast, Convert, Passthrough
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.gather import Gather, ScatterAdd, scatter_add
from tfconv.ops.geometry import Axis, Primitive
from tfconv.ops.matmul import MatMul
from tfconv.ops.pad import Pad
from tfconv.ops.pooling import MaxPool, MaxPoolGradient
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Reshape, Transpose
from tfconv.ops.slicing import Slice

# For each axis of an operand, the result's axis that follows it. With None, all of it is read.
Follows = Sequence[int | None]


class Local(NamedTuple):
    """How to compute `box` of a result, from tiles that hold just what `reads` lists."""

    box: Box
    reads: Sequence[tuple[Tensor, Box]]
    build: Callable[..., Tensor]


class Rule(NamedTuple):
    follows: Sequence[tuple[Tensor, Follows]]
    local: Callable[[Box], Local]
    # Whether all that it reads whole are channels, whose chunks may be merged.
    merges: bool = False


def rule_for(result: Tensor, values: Callable[[Tensor], np.ndarray | None]) -> Rule:
    """Every extent is known. `values` has those of the tensors that do not depend on Dask's."""
    node, op = result.node, result.op
    match op:
        case ConvolutionOp() | MaxPool() | MaxPoolGradient():
            return Windows(node).rule()
        case Gather(axis) | ScatterAdd(axis) if node.inputs[1].ndim == 1:
            if (indices := values(node.inputs[1])) is not None:
                extent = len(whole(node.inputs[0] if type(op) is Gather else result)[axis])
                local = _gather if type(op) is Gather else _scatter
                return _in_place(node, local, axis, indices % max(extent, 1))
        case Concat(axis):
            return _in_place(node, _concat, axis)._replace(follows=_alike(node.inputs))
        case Pad():
            return _in_place(node, _pad, known(node.inputs[1].spec.values or ())[::2])
        case Slice():
            return _in_place(node, _slice, op.ranges([each.spec for each in node.inputs]))
    follows = _following(result)
    return Rule(follows, functools.partial(_along_axes, result, follows), type(op) is MatMul)


def _alike(operands: Sequence[Tensor]) -> list[tuple[Tensor, Follows]]:
    return [(operand, range(operand.ndim)) for operand in operands]


def _in_place(node: Node, local: Callable[..., Local], *settings: Any) -> Rule:
    """For an op whose axes are those of its first operand."""
    return Rule(_alike(node.inputs[:1]), functools.partial(local, node, *settings))


def _following(result: Tensor) -> list[tuple[Tensor, Follows]]:
    """For the ops that keep some axes as they are. By default, none is kept."""
    op, operands, shape = result.op, result.node.inputs, known(result.spec.shape)
    follows: list[list[int | None]] = [[None] * operand.ndim for operand in operands]
    source = known(operands[0].spec.shape) if operands else ()
    match op:
        case Elementwise() | Cast() | Convert() | Passthrough() | BroadcastTo():
            for number in range(len(operands) if isinstance(op, Elementwise) else 1):
                own = operands[number].spec.shape
                places = enumerate(own, len(shape) - len(own))
                follows[number] = [axis if n == shape[axis] else None for axis, n in places]
        case SumTo():
            places = enumerate(source, len(shape) - len(source))
            follows[0] = [axis if axis >= 0 and n == shape[axis] else None for axis, n in places]
        case Transpose(permutation):
            follows[0] = np.argsort(permutation).tolist()
        case Reshape():
            kept = {(math.prod(shape[:axis]), n): axis for axis, n in enumerate(shape) if n > 1}
            follows[0] = [kept.get((math.prod(source[:a]), n)) for a, n in enumerate(source)]
        case Reduce(_, axes, keepdims):
            for place, axis in enumerate(a for a in range(len(source)) if a not in axes):
                follows[0][axis] = axis if keepdims else place
        case MatMul(False) if operands[1].ndim == 2:
            follows[0][:-1] = range(len(source) - 1)
    pairs: list[tuple[Tensor, Follows]] = list(zip(operands, follows, strict=True))
    return pairs[:1] if isinstance(op, Passthrough | BroadcastTo | Reshape | SumTo) else pairs


def _along_axes(result: Tensor, follows: Sequence[tuple[Tensor, Follows]], wanted: Box) -> Local:
    op, followed = result.op, {axis for _, axes in follows for axis in axes}
    is_free = isinstance(op, BroadcastTo)
    box = tuple(wanted[a] if is_free or a in followed else n for a, n in enumerate(whole(result)))
    reads = [
        (x, tuple(n if axis is None else box[axis] for axis, n in zip(axes, whole(x), strict=True)))
        for x, axes in follows
    ]

    def build(*tiles: Tensor) -> Tensor:
        if isinstance(op, Passthrough):
            return tiles[0]
        if isinstance(op, BroadcastTo | Reshape | SumTo):
            tiles += (tc.constant(np.array(sizes(box), np.int64)),)
        return apply(op, tiles).output(result.index)

    return Local(box, reads, build)


def _gather(node: Node, axis: int, indices: np.ndarray, box: Box) -> Local:
    chosen = indices[box[axis].start : box[axis].stop]
    pieces = runs(chosen)
    places = np.searchsorted(np.concatenate(list(map(np.array, pieces))), chosen)
    reads = [(node.inputs[0], replaced(box, axis, piece)) for piece in pieces]
    return Local(box, reads, lambda *tiles: tc.gather(tc.concat(list(tiles), axis), places, axis))


def _scatter(node: Node, axis: int, indices: np.ndarray, box: Box) -> Local:
    cells = box[axis]
    pieces = runs(np.flatnonzero((indices >= cells.start) & (indices < cells.stop)), gap=1)
    pieces = pieces or [range(0)]
    places = np.concatenate([indices[piece.start : piece.stop] for piece in pieces]) - cells.start

    def build(*tiles: Tensor) -> Tensor:
        return scatter_add(tc.concat(list(tiles), axis), tc.constant(places), sizes(box), axis)

    return Local(box, [(node.inputs[0], replaced(box, axis, piece)) for piece in pieces], build)


def _concat(node: Node, axis: int, box: Box) -> Local:
    reads, start = [], 0
    for operand in node.inputs:
        own = whole(operand)[axis]
        reads.append((operand, replaced(box, axis, overlap(shifted(box[axis], -start), own))))
        start += len(own)
    return Local(box, reads, lambda *tiles: tc.concat(list(tiles), axis))


def _pad(node: Node, befores: Sequence[int], box: Box) -> Local:
    x, _, fill = node.inputs
    wanted = tuple(map(shifted, box, (-before for before in befores)))
    read = tuple(map(overlap, wanted, whole(x)))
    pads = list(map(_margins, read, wanted))
    return Local(box, [(x, read), (fill, ())], lambda t, v: tc.pad(t, pads, constant_values=v))


def _slice(node: Node, kept: Sequence[range], box: Box) -> Local:
    chosen = [cells[part.start : part.stop] for cells, part in zip(kept, box, strict=True)]
    read = tuple(range(min(c[0], c[-1]), max(c[0], c[-1]) + 1) for c in chosen)
    steps = tuple(slice(None, None, cells.step) for cells in chosen)
    return Local(box, [(node.inputs[0], read)], lambda tile: tile[steps])


def _margins(have: range, wanted: range) -> tuple[int, int]:
    """The pads that turn one range into the other. A negative one crops."""
    return (have.start - wanted.start, wanted.stop - have.stop) if have else (len(wanted), 0)


class Windows:
    """A convolution or a pooling, between the forward pass's input x and its output y."""

    def __init__(self, node: Node) -> None:
        op: Any = node.op
        self._node, self._op, (result,) = node, op, node.outputs
        if isinstance(op, ConvolutionOp):
            convolution = op.convolution([each.spec for each in node.inputs], result.spec)
            self.primitive, geometry = convolution.primitive, convolution.geometry
            self._first, self._second = (node.inputs[n] for n in op.data_operands)
        else:
            geometry, is_forward = op.geometry(node.inputs[0].spec), type(op) is MaxPool
            self.primitive = Primitive.FORWARD if is_forward else Primitive.INPUT_GRADIENT
            self._first, self._second = node.inputs[-1], node.inputs[0]
        self._axes, self._layout = geometry.axes, op.data_format
        self._x_channels, self._y_channels = (
            range(self._layout.split(shape)[2])
            for shape in (geometry.input_shape, geometry.output_shape)
        )

    def rule(self) -> Rule:
        """A filter gradient has no boxes of its own: it is the sum of its `part`s."""
        batch, spatial, _ = self._layout.split(range(self._first.ndim))
        follows = [(self._first, self._layout.join(batch, spatial, None))]
        if self.primitive is Primitive.FILTER_GRADIENT:
            return Rule([(self._second, follows[0][1])], self.part, merges=True)
        local = self._forward if self.primitive is Primitive.FORWARD else self._backward
        return Rule(follows, local, merges=True)

    def part(self, of_dy: Box) -> Local:
        x, y, op = self._around(of_dy)
        shape = self._node.inputs[1]
        reads = [(self._first, x), (shape, whole(shape)), (self._second, y)]
        return Local(whole(self._node.output()), reads, lambda *tiles: apply(op, tiles).output())

    def _forward(self, box: Box) -> Local:
        x, y, op = self._around(box)
        reads = [(self._first, x), *((w, whole(w)) for w in self._node.inputs[1:])]
        return Local(y, reads, lambda *tiles: apply(op, tiles).output())

    def _backward(self, wanted: Box) -> Local:
        batch, cells, _ = self._layout.split(wanted)
        box = self._layout.join(batch, cells, self._x_channels)
        positions = list(map(_spanning, self._axes, cells))
        dtype = self._first.dtype
        if not all(positions):
            return Local(box, [], lambda: tc.broadcast_to(np.zeros((), dtype), sizes(box)))
        x, y, op = self._around(self._layout.join(batch, positions, None))
        is_pool = isinstance(op, MaxPoolGradient)
        reads = [(self._second, x if is_pool else whole(self._second)), (self._first, y)]

        def build(*tiles: Tensor) -> Tensor:
            if is_pool:
                dx = apply(op, tiles).output()
            else:
                shape = tc.constant(np.array(sizes(x), np.int64))
                dx = apply(op.sibling(Primitive.INPUT_GRADIENT), [shape, *tiles]).output()
            return tc.pad(dx, list(map(_margins, x, box)))

        return Local(box, reads, build)

    def _around(self, outputs: Box) -> tuple[Box, Box, Any]:
        """The boxes of x and y for these windows, and the op padded at x's true edges only."""
        batch, positions, _ = self._layout.split(outputs)
        spans = [
            range(p[0] * a.stride - a.before, p[-1] * a.stride - a.before + a.reach)
            for a, p in zip(self._axes, positions, strict=True)
        ]
        cells = list(map(overlap, spans, (range(axis.extent) for axis in self._axes)))
        return (
            self._layout.join(batch, cells, self._x_channels),
            self._layout.join(batch, positions, self._y_channels),
            attrs.evolve(self._op, padding=tuple(map(_margins, cells, spans))),
        )


def _spanning(axis: Axis, cells: range) -> range:
    """The windows that span any of these cells."""
    first = -((axis.reach - 1 - cells[0] - axis.before) // axis.stride)
    return overlap(
        range(first, (cells[-1] + axis.before) // axis.stride + 1), range(axis.positions)
    )
