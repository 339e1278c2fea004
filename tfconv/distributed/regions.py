"""The region rules: which cells of its operands an op reads for one box of its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

import tfconv as tc
from tfconv.distributed.boxes import Box, Margins, margins, overlap, replaced, shifted, sizes, whole
from tfconv.distributed.indices import Boundary, Lookup, indices_of
from tfconv.distributed.rules import Follows, Link, Local, Rule, Sum
from tfconv.distributed.windows import Windows
from tfconv.graph.spec import known
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import Cast, Convert, widened
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.gather import Gather, ScatterAdd, scatter_add
from tfconv.ops.matmul import MatMul
from tfconv.ops.one_hot import OneHot
from tfconv.ops.pad import Pad
from tfconv.ops.pooling import MaxPool, MaxPoolGradient
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Reshape, Transpose
from tfconv.ops.slicing import Slice

# Their second operand is the result's sizes, for which a tile has its own.
_SIZED = BroadcastTo | Reshape | SumTo

_LOOKUPS = 256


def rule_for(result: Tensor) -> Rule:
    """Every extent is known. An op without a rule of its own reads all of each operand."""
    operands = result.node.inputs
    match op := result.op:
        case ConvolutionOp() | MaxPool() | MaxPoolGradient():
            return Windows(result).rule()
        case Gather(axis) | ScatterAdd(axis) if rule := _indexing(result, axis):
            return rule
        case Concat(axis):
            links = [Link(operand, range(result.ndim)) for operand in operands]
            return Rule(links, functools.partial(_concat, operands, axis))
        case Pad():
            return _in_place(result, None, _pad, known(operands[1].spec.values or ())[::2])
        case Slice():
            kept = [cells or range(0) for cells in op.ranges([each.spec for each in operands])]
            return _in_place(result, [Fraction(1, abs(c.step)) for c in kept], _slice, kept)
        case MatMul():
            return _product(result, op)
    links = _links(result)
    rule = Rule(links, functools.partial(_along_axes, result, links))
    if type(op) is not SumTo:
        return rule
    terms = [Link(operands[0], range(operands[0].ndim))]
    return rule._replace(sum=_sum(result, operands[0], terms, links[0].follows))


def _in_place(
    result: Tensor, scales: Sequence[Fraction] | None, local: Callable[..., Local], *settings: Any
) -> Rule:
    """For an op whose axes are those of its first operand."""
    link = Link(result.node.inputs[0], range(result.ndim), scales)
    return Rule([link], functools.partial(local, result.node.inputs, *settings))


def _links(result: Tensor) -> list[Link]:
    """For the ops that keep some axes as they are."""
    op, shape = result.op, known(result.spec.shape)
    operands = result.node.inputs[:1] if isinstance(op, _SIZED) else result.node.inputs
    follows: list[list[int | None]] = [[None] * operand.ndim for operand in operands]
    source = known(operands[0].spec.shape) if operands else ()
    match op:
        case Elementwise() | Cast() | Convert() | BroadcastTo() | SumTo():
            follows = [_aligned(known(operand.spec.shape), shape) for operand in operands]
        case Transpose(permutation):
            follows[0] = np.argsort(permutation).tolist()
        case Reshape():
            kept = {(math.prod(shape[:axis]), n): axis for axis, n in enumerate(shape) if n > 1}
            follows[0] = [kept.get((math.prod(source[:a]), n)) for a, n in enumerate(source)]
        case Reduce(_, axes, keepdims):
            for place, axis in enumerate(a for a in range(len(source)) if a not in axes):
                follows[0][axis] = axis if keepdims else place
        case OneHot(_, added):
            follows[0] = [axis + (axis >= added) for axis in range(len(source))]
    return list(map(Link, operands, follows))


def _aligned(own: Sequence[int], shape: Sequence[int]) -> list[int | None]:
    """Matches axes from the last one, as broadcasting does."""
    places = enumerate(own, len(shape) - len(own))
    return [axis if axis >= 0 and n == shape[axis] else None for axis, n in places]


def _product(result: Tensor, op: MatMul) -> Rule:
    (a, b), rows, columns = result.node.inputs, result.ndim - 2, result.ndim - 1
    leading = known(result.spec.shape)[:-2]
    of_a, of_b = (_aligned(known(each.spec.shape)[:-2], leading) for each in (a, b))
    links = [
        Link(a, [*of_a, None, rows] if op.transpose_a else [*of_a, rows, None]),
        Link(b, [*of_b, columns, None] if op.transpose_b else [*of_b, None, columns]),
    ]
    rule = Rule(links, functools.partial(_along_axes, result, links))
    if op == MatMul(True, False) and b.spec.shape[:-2] == leading:  # a matrix's gradient
        terms = [Link(a, [*of_a, rows, None]), Link(b, [*range(columns), None])]
        return rule._replace(sum=_sum(result, b, terms, [*range(rows), None, None]))
    if b.ndim == 2 and not op.transpose_a:  # a dense layer
        return rule._replace(channels=[(a, a.ndim - 1), (b, 0), (b, 1)])
    return rule


def _along_axes(result: Tensor, links: Sequence[Link], wanted: Box) -> Local:
    followed = {axis for link in links for axis in link.follows}
    is_free = type(result.op) is BroadcastTo
    box = tuple(wanted[a] if is_free or a in followed else n for a, n in enumerate(whole(result)))
    return Local(box, [_read(link, box) for link in links], _applied, (sizes(box),))


def _read(link: Link, box: Box) -> tuple[Tensor, Box]:
    pairs = zip(link.follows, whole(link.operand), strict=True)
    return link.operand, tuple(cells if axis is None else box[axis] for axis, cells in pairs)


def _applied(result: Tensor, tiles: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    if isinstance(result.op, _SIZED):
        tiles = [*tiles, tc.constant(np.array(shape, np.int64))]
    return apply(result.op, tiles).output(result.index)


def _sum(result: Tensor, terms: Tensor, links: Sequence[Link], kept: Follows) -> Sum:
    """For an op whose part is the op itself on tiles. The links are in its operands' order."""

    def part(of_terms: Box) -> Local:
        cells = dict(zip(kept, of_terms, strict=True))
        box = tuple(cells.get(axis, every) for axis, every in enumerate(whole(result)))
        return Local(box, [_read(link, of_terms) for link in links], _part, (sizes(box),))

    return Sum(terms, links, kept, part)


def _part(result: Tensor, tiles: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return _applied(result, list(map(widened, tiles)), shape)


def _indexing(result: Tensor, axis: int) -> Rule | None:
    x, is_gather = result.node.inputs[0], type(result.op) is Gather
    extent = len(whole(x if is_gather else result)[axis])
    if (indices := indices_of(result.node.inputs[1], extent, axis)) is None:
        return None
    scales = [Fraction(1)] * x.ndim
    if not isinstance(indices, Boundary):  # which, like a pad, stretches nothing
        scales[axis] = Fraction(len(whole(result)[axis]) or 1, len(whole(x)[axis]) or 1)
    # Tiles lie on a grid, so each range comes up many times.
    look_up = functools.lru_cache(_LOOKUPS)(indices.gather if is_gather else indices.scatter)
    return _in_place(result, scales, _indexed, axis, look_up)


def _indexed(
    operands: Sequence[Tensor], axis: int, look_up: Callable[[range], Lookup], box: Box
) -> Local:
    pieces, indices = look_up(box[axis])
    reads = [(operands[0], replaced(box, axis, piece)) for piece in pieces]
    if indices is None:
        return Local(box, reads, _joined, (axis,))
    return Local(box, reads, _moved, (axis, indices, sizes(box)))


def _moved(
    result: Tensor, tiles: Sequence[Tensor], axis: int, indices: bytes, shape: Sequence[int]
) -> Tensor:
    x = _joined(result, tiles, axis)
    vector = tc.constant(np.frombuffer(indices, np.int64))
    if type(result.op) is Gather:
        return tc.gather(x, vector, axis)
    return scatter_add(x, vector, shape, axis)


def _concat(operands: Sequence[Tensor], axis: int, box: Box) -> Local:
    reads, start = [], 0
    for operand in operands:
        own = whole(operand)[axis]
        reads.append((operand, replaced(box, axis, overlap(shifted(box[axis], -start), own))))
        start += len(own)
    return Local(box, reads, _joined, (axis,))


def _joined(_: Tensor, tiles: Sequence[Tensor], axis: int) -> Tensor:
    return tiles[0] if len(tiles) == 1 else tc.concat(list(tiles), axis)


def _pad(operands: Sequence[Tensor], befores: Sequence[int], box: Box) -> Local:
    x, _, fill = operands
    wanted = tuple(map(shifted, box, (-before for before in befores)))
    read = tuple(map(overlap, wanted, whole(x)))
    return Local(box, [(x, read), (fill, ())], _padded, (tuple(map(margins, read, wanted)),))


def _padded(_: Tensor, tiles: Sequence[Tensor], pads: Margins) -> Tensor:
    return tc.pad(tiles[0], pads, constant_values=tiles[1])


def _slice(operands: Sequence[Tensor], kept: Sequence[range], box: Box) -> Local:
    chosen = [cells[part.start : part.stop] for cells, part in zip(kept, box, strict=True)]
    read = tuple(range(min(c[0], c[-1]), max(c[0], c[-1]) + 1) for c in chosen)
    return Local(box, [(operands[0], read)], _stepped, tuple(cells.step for cells in chosen))


def _stepped(_: Tensor, tiles: Sequence[Tensor], *steps: int) -> Tensor:
    return tiles[0][tuple(slice(None, None, step) for step in steps)]
