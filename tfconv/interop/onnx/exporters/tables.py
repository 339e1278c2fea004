"""Index tables whose sizes depend on a feed. The others are saved as constants."""

from __future__ import annotations

import tfconv as tc
from tfconv.graph.op import Op
from tfconv.graph.tensor import Node, Tensor
from tfconv.interop.onnx.exporters.emitting import Rule, emit, int64
from tfconv.interop.tables import spelled_out
from tfconv.ops.tables import BoundaryIndices, Range, ResizeTable, Table, WindowPads


def _range(op: Range, node: Node) -> Tensor:
    count = int64(node.inputs[0])[0]
    return emit("Range", [tc.constant(0, "int64"), count, tc.constant(1, "int64")], node.specs[0])


def _table(op: Table, node: Node) -> Tensor:
    return spelled_out(op, list(int64(node.inputs[0])))


RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((BoundaryIndices, ResizeTable, WindowPads), _table),
    Range: _range,
}
