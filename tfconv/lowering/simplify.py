"""Rewrites that replace one op by fewer or plainer ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfconv.lowering.bound import View
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.array import Cast, SameShape, StopGradient
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.pad import Pad
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Reshape, Transpose
from tfconv.ops.slicing import Slice
from tfconv.ops.state import Assign
from tfconv.ops.training import InTraining


def resolve_updates(flow: Flow) -> None:
    """The interpreter stores next values itself, so computing them is plain arithmetic."""

    def rule(flow: Flow, instruction: Instruction) -> int:
        op, inputs, _ = instruction
        assert type(op) is Assign
        return flow.emit(Elementwise("add"), *inputs) if op.accumulate else inputs[1]

    flow.apply(rule, Assign)


def drop_identities(flow: Flow) -> None:
    """An op that keeps every cell, in order, is a view of its operand."""

    def rule(flow: Flow, instruction: Instruction) -> int | None:
        source, result = instruction.inputs[0], instruction.outputs.start
        if flow.cells(source) == flow.cells(result) and _moves_nothing(flow, instruction):
            return flow.view(source, flow.shape(result))
        return None

    marks = InTraining, SameShape, StopGradient
    flow.apply(rule, Reshape, Cast, BroadcastTo, SumTo, Reduce, Concat, Pad, Slice, *marks)


def sums_as_reductions(flow: Flow) -> None:
    """Once the extents are known, so are the axes of a `SumTo`."""

    def rule(flow: Flow, instruction: Instruction) -> int:
        source, shape = instruction.inputs[0], flow.shape(instruction.outputs.start)
        axes = SumTo.axes(flow.shape(source), shape)
        return flow.view(flow.emit(Reduce("sum", axes, keepdims=True), source), shape)

    flow.apply(rule, SumTo)


def delay_broadcasts(flow: Flow) -> None:
    """f(broadcast(x), y) -> broadcast(f(x, y)), where y often makes the broadcast needless."""

    def rule(flow: Flow, instruction: Instruction) -> int | None:
        op, inputs, outputs = instruction
        small = tuple(flow.source(n) if type(flow.op(n)) is BroadcastTo else n for n in inputs)
        if small == inputs:
            return None
        result, shape = flow.emit(op, *small), flow.shape(outputs.start)
        if flow.cells(result) == flow.cells(outputs.start):
            return flow.view(result, shape)
        return flow.emit(BroadcastTo(), result, flow.sizes(shape))

    if flow.has(BroadcastTo):
        flow.apply(rule, Elementwise, Cast)


def simplify_transposes(flow: Flow) -> None:
    """Transposes compose, and moving axes of extent 1 moves no cell."""

    def rule(flow: Flow, instruction: Instruction) -> int:
        op, (source,), outputs = instruction
        if type(op) is Transpose:
            source, permutation = _composed(flow, source, op.permutation)
            moved = [axis for axis in permutation if flow.shape(source)[axis] != 1]
            if moved != sorted(moved):
                return flow.emit(Transpose(permutation), source)
        return flow.view(source, flow.shape(outputs.start))

    if flow.has(Transpose):
        flow.apply(rule, Transpose, View)


def transposed(flow: Flow, slot: int, permutation: Sequence[int]) -> int:
    """The slot with its axes permuted, by one transpose at most."""
    slot, permutation = _composed(flow, slot, permutation)
    if list(permutation) == sorted(permutation):
        return slot
    return flow.emit(Transpose(permutation), slot)


def pads_of(flow: Flow, pad: Instruction) -> np.ndarray:
    """The (before, after) of each axis."""
    return flow.specs[pad.inputs[1]].entries()


def _composed(flow: Flow, slot: int, permutation: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    if type(inner := flow.op(slot)) is Transpose:
        return flow.source(slot), tuple(inner.permutation[axis] for axis in permutation)
    return slot, tuple(permutation)


def _moves_nothing(flow: Flow, instruction: Instruction) -> bool:
    """Given that the op's result has as many cells as its first operand."""
    op, inputs, outputs = instruction
    if type(op) is Pad:
        return not pads_of(flow, instruction).any()
    if type(op) is Slice:
        return all(step > 0 for step in op.steps)
    return flow.specs[inputs[0]].dtype == flow.specs[outputs.start].dtype
