"""Running a channels-first network channels-last, where the kernels are fastest.

Each convolution is wrapped in a pair of transposes. The one after it is then pushed past every op
that can work in either layout, until it cancels against the one before the next convolution.
"""

from __future__ import annotations

import attrs

from tfconv.graph.op import Op
from tfconv.lowering.bound import Convolve
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.lowering.simplify import pads_of, transposed
from tfconv.ops.array import Cast
from tfconv.ops.broadcasting import BroadcastTo
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.geometry import Primitive
from tfconv.ops.options import DataFormat
from tfconv.ops.pad import Pad
from tfconv.ops.pooling import PoolOp
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Transpose
from tfconv.ops.slicing import Slice


def channels_last(flow: Flow) -> None:
    if _pays(flow):
        flow.apply(_moved)


def _pays(flow: Flow) -> bool:
    """Whether some transposes would cancel. The kernels take either layout, so none is needed."""
    downstream: set[int] = set()
    for op, inputs, outputs in flow.instructions:
        follows = not downstream.isdisjoint(inputs)
        if _is_channels_first(op):
            if follows or _was_last(flow, inputs[0]):
                return True
            follows = True
        if follows:
            downstream.update(outputs)
    return False


def _is_channels_first(op: Op) -> bool:
    if type(op) is Convolve:
        return op.convolution.geometry.channels_first
    return isinstance(op, PoolOp) and op.data_format is DataFormat.CHANNEL_FIRST


def _to_first(rank: int) -> tuple[int, ...]:
    """Also, for each channels-first axis, its place when channels are last."""
    return (0, rank - 1, *range(1, rank - 1))


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _was_last(flow: Flow, slot: int) -> bool:
    op = flow.op(slot)
    return (
        type(op) is Transpose
        and op.permutation == _to_first(len(op.permutation))
        and slot not in flow.fixed
    )


def _last(flow: Flow, slot: int, rank: int) -> int:
    """The channels-last form of an operand that broadcasts to the given rank."""
    if not (shape := flow.shape(slot)):
        return slot
    return transposed(flow, flow.view(slot, (1,) * (rank - len(shape)) + shape), _to_last(rank))


def _moved(flow: Flow, instruction: Instruction) -> int | None:
    op, inputs, outputs = instruction
    ranks = [len(flow.shape(slot)) for slot in inputs if _was_last(flow, slot)]
    if type(op) is Convolve:
        return _convolution(flow, op, *inputs) if _is_channels_first(op) else None
    if _is_channels_first(op):
        ranks = [len(flow.shape(inputs[0]))]
    if not ranks or len(outputs) != 1:
        return None
    rank, shape = max(ranks), flow.shape(outputs.start)
    if type(op) is Reduce:
        axes = tuple(sorted(_to_first(rank)[axis] for axis in op.axes))
        reduced = flow.emit(Reduce(op.function, axes, keepdims=True), flow.source(inputs[0]))
        return flow.view(transposed(flow, reduced, _to_first(rank)), shape)
    result = _rank_preserving(flow, instruction, rank) if len(shape) == rank else None
    return None if result is None else transposed(flow, result, _to_first(rank))


def _convolution(flow: Flow, op: Convolve, first: int, second: int) -> int:
    convolution, rank = op.convolution, len(flow.shape(first))
    op = op.changed(geometry=attrs.evolve(convolution.geometry, channels_first=False))
    if convolution.primitive is Primitive.FILTER_GRADIENT:
        return flow.emit(op, _last(flow, first, rank), _last(flow, second, rank))
    op = op.changed(result_shape=tuple(convolution.result_shape[n] for n in _to_last(rank)))
    return transposed(flow, flow.emit(op, _last(flow, first, rank), second), _to_first(rank))


def _rank_preserving(flow: Flow, instruction: Instruction, rank: int) -> int | None:
    """The op's result with channels last, if the op can be restated that way."""
    op, inputs, outputs = instruction
    place = _to_first(rank)
    # The leading operands are images. `rest` replaces the others.
    images, rest = inputs[:1], inputs[1:]
    match op:
        case Elementwise() | Cast():
            images, rest = inputs, ()
        case PoolOp(data_format=DataFormat.CHANNEL_FIRST):
            op = attrs.evolve(op, data_format=DataFormat.CHANNEL_LAST)
            images = inputs
            rest = ()
        case Concat(axis):
            op, images, rest = Concat(place[axis]), inputs, ()
        case Slice(axes, steps):
            op = Slice(tuple(place[axis] for axis in axes), steps)
        case Pad():
            rest = (flow.sizes(pads_of(flow, instruction)[list(_to_last(rank))]), inputs[2])
        case Gather(axis) if len(flow.shape(inputs[1])) == 1:
            op = Gather(place[axis])
        case ScatterAdd(axis) if len(flow.shape(inputs[1])) == 1:
            op = ScatterAdd(place[axis])
            rest = (inputs[1], _last_sizes(flow, outputs.start))
        case BroadcastTo():
            rest = (_last_sizes(flow, outputs.start),)
        case _:
            return None
    return flow.emit(op, *(_last(flow, slot, rank) for slot in images), *rest)


def _last_sizes(flow: Flow, slot: int) -> int:
    shape = flow.shape(slot)
    return flow.sizes([shape[axis] for axis in _to_last(len(shape))])
