"""Where a graph treats each sample by itself, and where it sums over the batch.

No op declares a batch axis. The shape rules are run for two sizes of batch, and show it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import tfconv as tc
from tfconv.graph.dtypes import is_inexact
from tfconv.graph.editing import rebuilt
from tfconv.graph.tensor import Node, Tensor, ordered
from tfconv.ops.array import ShapeOf
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.gather import Gather
from tfconv.ops.reduction import Reduce
from tfconv.ops.slicing import Slice

_BATCHES = 4, 6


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

    The exception is a mean over the batch that the samples read, as in a batch normalisation.
    """

    def __init__(self, roots: Sequence[Tensor], batched: Mapping[Tensor, Sequence[int]]) -> None:
        """`batched` has the feeds with a row for each sample, and the shape of one row."""
        self._small, self._large = (
            rebuilt(roots, {t: tc.placeholder(t.dtype, [n, *row]) for t, row in batched.items()})
            for n in _BATCHES
        )
        # The sums and counts over the batch, and all that is made of them, bar their ratios.
        growing = set[Tensor]()
        for node in value_nodes(roots, batched):
            if type(node.op) is ShapeOf:
                continue
            if any(map(self.has_rows, node.outputs)):
                self._check_per_sample(node, growing)
            elif any(map(self.has_rows, node.inputs)):
                if type(node.op) is not Reduce:
                    _refuse(node, "combines samples, but is no sum, mean, maximum or minimum")
                growing.update(node.outputs if node.op.function == "sum" else ())
            elif not (node.op == Elementwise("divide") and growing.issuperset(node.inputs)):
                is_growing = not growing.isdisjoint(node.inputs)
                growing.update(t for t in node.outputs if is_growing or self._is_count(t))

    def axes(self, tensor: Tensor) -> list[int]:
        """Those that grow with the batch."""
        shapes = zip(self._small[tensor].spec.shape, self._large[tensor].spec.shape, strict=True)
        return [axis for axis, (small, large) in enumerate(shapes) if small != large]

    def has_rows(self, tensor: Tensor) -> bool:
        return bool(self.axes(tensor))

    def batch_axis(self, result: Tensor) -> int:
        """The axis along which the shards' results are joined."""
        (axis,) = self.axes(result)
        if self._small[result].spec.shape[axis] != _BATCHES[0]:
            _refuse(result.node, "is an output whose batch axis is merged with another")
        return axis

    def is_total(self, tensor: Tensor) -> bool:
        """Whether it is a reduction over the batch."""
        is_reduced = type(tensor.op) is Reduce and not self.has_rows(tensor)
        return is_reduced and self.has_rows(tensor.node.inputs[0])

    def _is_count(self, tensor: Tensor) -> bool:
        is_number = is_inexact(tensor.dtype)  # integers are sizes, which each shard has its own of
        return is_number and self._small[tensor].spec.values != self._large[tensor].spec.values

    def _check_per_sample(self, node: Node, growing: set[Tensor]) -> None:
        if not growing.isdisjoint(node.inputs):
            _refuse(node, "applies a sum or a count over the batch to each sample; reduce first")
        op, picked = node.op, set[int]()
        if isinstance(op, Gather | Slice):
            picked = set(op.axes if isinstance(op, Slice) else [op.axis])
            picked &= set(self.axes(node.inputs[0]))
        if picked or not all(map(self._is_in_proportion, node.outputs)):
            _refuse(node, "relates samples to each other")

    def _is_in_proportion(self, tensor: Tensor) -> bool:
        small, large, axes = self._small[tensor].spec, self._large[tensor].spec, self.axes(tensor)
        return len(axes) <= 1 and all(
            (small.shape[axis] or 0) * _BATCHES[1] == (large.shape[axis] or 0) * _BATCHES[0]
            for axis in axes
        )


def _refuse(node: Node, fault: str) -> NoReturn:
    raise tc.ArgumentError(
        f"DataParallel cannot cut the batch into shards: {node.op.kind} ({node.name!r}) {fault}"
    )
