"""Ops that move cells."""

from __future__ import annotations

from typing import Any

import tfconv as tc
from tfconv.graph.op import Op
from tfconv.graph.tensor import Node, Tensor
from tfconv.interop.onnx.exporters.emitting import Rule, emit, int64
from tfconv.ops.array import SameShape, ShapeOf, StopGradient
from tfconv.ops.broadcasting import BroadcastTo
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.pad import Pad
from tfconv.ops.shaping import Concat, Reshape, Transpose, extent, extents
from tfconv.ops.slicing import Slice


def _with_integers(op_type: str, node: Node, **attributes: Any) -> Tensor:
    x, integers = node.inputs
    return emit(op_type, [x, int64(integers)], node.specs[0], **attributes)


def _transpose(op: Transpose, node: Node) -> Tensor:
    if len(op.permutation) < 2:
        return node.inputs[0]
    return emit("Transpose", node.inputs, node.specs[0], perm=op.permutation)


def _pad(op: Pad, node: Node) -> Tensor:
    x, pairs, fill = node.inputs
    if not x.ndim:  # ONNX Runtime refuses to pad a scalar
        return x
    return emit("Pad", [x, tc.reshape(tc.transpose(int64(pairs)), [-1]), fill], node.specs[0])


def _slice(op: Slice, node: Node) -> Tensor:
    x, starts, stops = node.inputs[0], int64(node.inputs[1]), int64(node.inputs[2])
    if min(op.steps, default=1) < 0:
        # Backward from before the front, ONNX would take the first cell, and Python takes none.
        fronts = int64([-extent(x, axis) for axis in op.axes])
        stops = tc.where((starts < fronts) & (int64(op.steps) < 0), 0, stops)
    return emit("Slice", [x, starts, stops, int64(op.axes), int64(op.steps)], node.specs[0])


def _scatter_add(op: ScatterAdd, node: Node) -> Tensor:
    updates, indices, sizes = node.inputs
    zeros = tc.broadcast_to(updates.dtype.type(0), sizes)
    targets, shape = tc.reshape(int64(indices), [-1]), extents(zeros)
    shape[op.axis] = extent(targets, 0)
    targets = tc.broadcast_to(tc.expand_dims(targets, range(1, zeros.ndim - op.axis)), shape)
    operands = [zeros, targets, tc.reshape(updates, shape)]
    return emit("ScatterElements", operands, node.specs[0], axis=op.axis, reduction="add")


RULES: dict[type[Op], Rule] = {
    BroadcastTo: lambda op, node: _with_integers("Expand", node),
    Concat: lambda op, node: emit("Concat", node.inputs, node.specs[0], axis=op.axis),
    Gather: lambda op, node: _with_integers("Gather", node, axis=op.axis),
    Pad: _pad,
    Reshape: lambda op, node: _with_integers("Reshape", node, allowzero=1),
    ScatterAdd: _scatter_add,
    ShapeOf: lambda op, node: emit("Shape", node.inputs, node.specs[0]),
    Slice: _slice,
    **dict.fromkeys((SameShape, StopGradient), lambda op, node: node.inputs[0]),
    Transpose: _transpose,
}
