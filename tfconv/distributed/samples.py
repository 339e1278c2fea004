"""Where a graph treats each sample by itself, and where it reduces over the batch.

No op declares a batch axis. The shape rules are run for two sizes of batch, and show it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import tfconv as tc
from tfconv.graph.editing import rebuilt
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Node, Tensor, ordered
from tfconv.ops.array import Cast, Convert, Passthrough, ShapeOf
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.convolution import ConvBackpropFilter, ConvolutionOp
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.lstm import Lstm
from tfconv.ops.matmul import MatMul
from tfconv.ops.one_hot import OneHot
from tfconv.ops.pad import Pad
from tfconv.ops.pooling import PoolOp
from tfconv.ops.random import RandomUniform
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Reshape, Transpose
from tfconv.ops.slicing import Slice

_BATCHES = 4, 6
_CANNOT = "DataParallel cannot cut the batch into shards"


def value_nodes(roots: Sequence[Tensor], cut: Collection[Tensor] = ()) -> list[Node]:
    """The nodes whose values the roots need, as against only their shapes."""
    nodes = ordered((root.node for root in roots if root not in cut), cut)
    needed = {root.node for root in roots}
    for node in reversed(nodes):
        if node in needed and type(node.op) is not ShapeOf:
            needed.update(tensor.node for tensor in node.inputs)
    return [node for node in nodes if node in needed]


class Samples:
    """It refuses a graph whose results would depend on how the batch is cut.

    A tensor has rows if one of its axes grows with the batch. Along that axis each sample's cells
    are adjacent, and the samples are in order.
    """

    def __init__(
        self, roots: Sequence[Tensor], batched: Mapping[Tensor, Sequence[int]],
        statistics: Collection[Tensor],
    ) -> None:  # fmt: skip
        """`batched` has one row's shape for each feed with rows. `statistics` are a shard's own."""
        try:
            self._small, self._large = (
                rebuilt(
                    roots, {t: tc.placeholder(t.dtype, [n, *row]) for t, row in batched.items()}
                )
                for n in _BATCHES
            )
        except tc.ShapeError as error:
            raise tc.ShapeError(
                f"{_CANNOT}, as the graph fixes its size. With batches of {_BATCHES}: {error}"
            ) from None
        # What has no rows, but depends on the whole batch or on its size.
        pooled, nodes, own = set[Tensor](), value_nodes(roots, batched), set(statistics)
        for node in reversed(nodes):
            if not own.isdisjoint(node.outputs):
                own.update(each for each in node.inputs if not self.has_rows(each))
        for node in nodes:
            data = [x for n, x in enumerate(node.inputs) if n not in node.op.size_operands]
            reads_rows = type(node.op) is not ShapeOf and any(map(self.has_rows, data))
            if any(map(self.has_rows, node.outputs)):
                if not pooled.isdisjoint(data):
                    _refuse(node, "applies a reduction or a count over the batch to each sample")
                if not self._keeps_apart(node):
                    _refuse(node, "relates the samples to each other, or has them on another axis")
            elif reads_rows and type(node.op) is not Reduce:
                _refuse(node, "combines samples, but is no sum, mean, maximum or minimum")
            else:
                is_pooled = reads_rows or not pooled.isdisjoint(node.inputs)
                outputs = (each for each in node.outputs if each not in own)
                pooled.update(each for each in outputs if self._differs(each, is_pooled))

    def axes(self, tensor: Tensor) -> list[int]:
        """Those that grow with the batch."""
        shapes = zip(self._small[tensor].spec.shape, self._large[tensor].spec.shape, strict=True)
        return [axis for axis, (small, large) in enumerate(shapes) if small != large]

    def has_rows(self, tensor: Tensor) -> bool:
        return bool(self.axes(tensor))

    def is_total(self, tensor: Tensor) -> bool:
        """Whether it is a reduction over the batch."""
        is_reduced = type(tensor.op) is Reduce and not self.has_rows(tensor)
        return is_reduced and self.has_rows(tensor.node.inputs[0])

    def _differs(self, tensor: Tensor, by_default: bool) -> bool:
        """Arithmetic on sizes shows by its values whether it depends on the batch's."""
        small = self._small[tensor].spec.values
        large = self._large[tensor].spec.values
        return small != large or (by_default and not is_known(small))

    def _keeps_apart(self, node: Node) -> bool:
        if not all(map(self._is_in_proportion, filter(self.has_rows, node.outputs))):
            return False
        op, first, result = node.op, node.inputs[0], node.output()
        match op:
            case ConvolutionOp() | PoolOp():
                return self.axes(result) == [0] and not isinstance(op, ConvBackpropFilter)
            case Lstm():
                return self.axes(first) == [0 if op.batch_first else 1]
            case Reshape():
                return self.has_rows(first) and self._cells_before(first) == self._cells_before(
                    result
                )
            case Concat(axis) | Gather(axis) | ScatterAdd(axis):
                return axis not in self.axes(first)
            case Slice(axes):
                return set(axes).isdisjoint(self.axes(first))
            case Pad():
                pads = self._small[node.inputs[1]].spec.entries()
                return self.has_rows(first) and not pads[self.axes(first)].any()
        cellwise = Elementwise | Cast | Convert | Passthrough | OneHot | RandomUniform
        return isinstance(op, cellwise | Transpose | BroadcastTo | SumTo | Reduce | MatMul)

    def _is_in_proportion(self, tensor: Tensor) -> bool:
        axis, *others = self.axes(tensor)
        small, large = (each[tensor].spec.shape[axis] or 0 for each in (self._small, self._large))
        return not (others or small % _BATCHES[0]) and small * _BATCHES[1] == large * _BATCHES[0]

    def _cells_before(self, tensor: Tensor) -> int:
        return math.prod(n or 0 for n in self._small[tensor].spec.shape[: self.axes(tensor)[0]])


def _refuse(node: Node, fault: str) -> NoReturn:
    raise tc.ArgumentError(f"{_CANNOT}: {node.op.kind} ({node.name!r}) {fault}")
