"""Where each tensor is cut into tiles, given the chunks of the feeds."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import tfconv as tc
from tfconv.distributed.fixed import is_fixed
from tfconv.distributed.regions import rule_for
from tfconv.distributed.rules import Link, Rule, Sum, TensorAxis
from tfconv.graph.spec import is_known, known
from tfconv.graph.tensor import Tensor, ordered
from tfconv.ops.array import ShapeOf
from tfconv.ops.broadcasting import BroadcastTo

# On each axis, where chunks start, and then its extent.
Edges = list[list[int]]


def edges_of(array: Any) -> Edges:
    return [[0, *itertools.accumulate(chunks)] for chunks in array.chunks]


class Split(NamedTuple):
    """The chunks of one axis of a feed, stretched by the strides and resizings since then.

    Pads and crops do not move them, so that regular chunks stay regular, as Zarr needs.
    """

    cuts: Sequence[int] = ()
    widest: int = 0
    scale: Fraction = Fraction(1)

    @classmethod
    def of(cls, chunks: Sequence[int]) -> Split:
        return cls(list(itertools.accumulate(filter(None, chunks)))[:-1], max(chunks))

    def count_within(self, extent: int) -> int:
        return bisect.bisect_right(self.cuts, (extent - 1) // self.scale)

    def edges(self, extent: int) -> list[int]:
        if not (count := self.count_within(extent)):
            return [0, extent]
        cuts = sorted({math.ceil(cut * self.scale) for cut in self.cuts[:count]})
        # An axis that has grown gets more chunks, not a larger last one.
        step = math.ceil(self.widest * self.scale)
        return [0, *cuts, *range(cuts[-1] + step, extent, step), extent]


class Chunking:
    """The splits of a graph's tensors, and which of them are sums over a split axis."""

    def __init__(self, results: Iterable[Tensor], arrays: Mapping[Tensor, Any]) -> None:
        tensors = [t for node in ordered(t.node for t in results) for t in node.outputs]
        self._rules = {t: rule_for(t) for t in tensors if _has_sizes(t) and not is_fixed(t)}
        self._channels = _channel_axes(self._rules)
        self._splits: dict[Tensor, list[Split]] = {}
        # For each such sum, the edges of its terms' tiles.
        self.sums: dict[Tensor, tuple[Sum, Edges]] = {}
        for tensor, rule in self._rules.items():
            if tensor in arrays:
                splits = list(map(Split.of, arrays[tensor].chunks))
            elif rule.sum:
                splits = self._summed(tensor, rule, rule.sum)
            else:
                splits = self._following(tensor, [*rule.links, *_shaped_like(tensor)])
            self._splits[tensor] = [
                Split() if (tensor, axis) in self._channels else split
                for axis, split in enumerate(splits)
            ]

    def edges(self, tensor: Tensor) -> Edges:
        return _edges(tensor, self._splits.get(tensor, [Split()] * tensor.ndim))

    def check(self, tensor: Tensor) -> None:
        """Refuses an op that would bring all of a split axis into one tile."""
        links = (self.sums[tensor][0] if tensor in self.sums else self._rules[tensor]).links
        for operand, follows, _ in links:
            shape = known(operand.spec.shape)
            for axis, split in enumerate(self._splits.get(operand, ())):
                if follows[axis] is None and all(shape) and split.count_within(shape[axis]):
                    raise tc.ArgumentError(
                        f"evaluate: {tensor.op.kind} ({tensor.name!r}) needs all of axis {axis} "
                        f"of its operand {operand.spec}, which is split; rechunk the feed to one "
                        "chunk on that axis, or evaluate the operand and leave this step to Dask"
                    )

    def _following(self, tensor: Tensor, links: Iterable[Link]) -> list[Split]:
        """On each axis, the finest of the operands' splits."""
        choices = [[Split()] for _ in range(tensor.ndim)]
        for operand, follows, scales in links:
            for number, split in enumerate(self._splits.get(operand, ())):
                if (axis := follows[number]) is not None:
                    scale = split.scale * (scales[number] if scales else 1)
                    choices[axis].append(split._replace(scale=scale))
        return list(map(_finest, choices, known(tensor.spec.shape)))

    def _summed(self, tensor: Tensor, rule: Rule, total: Sum) -> list[Split]:
        of_terms = self._following(total.terms, total.links)
        edges = _edges(total.terms, of_terms)
        is_split = any(a is None and len(e) > 2 for a, e in zip(total.kept, edges, strict=True))
        if not is_split or 0 in total.terms.spec.shape:
            return self._following(tensor, rule.links)
        self.sums[tensor] = total, edges
        kept = dict(zip(total.kept, of_terms, strict=True))
        return [kept.get(axis, Split()) for axis in range(tensor.ndim)]


def _has_sizes(tensor: Tensor) -> bool:
    return all(is_known(each.spec.shape) for each in (tensor, *tensor.node.inputs))


def _edges(tensor: Tensor, splits: Sequence[Split]) -> Edges:
    return list(map(Split.edges, splits, known(tensor.spec.shape)))


def _finest(splits: Sequence[Split], extent: int) -> Split:
    return max(splits, key=lambda split: (split.count_within(extent), bool(split.cuts)))


def _shaped_like(tensor: Tensor) -> list[Link]:
    """`ones_like(y)`, where gradients start, reads nothing of y but is as large."""
    if type(tensor.op) is BroadcastTo and type((sizes := tensor.node.inputs[1]).op) is ShapeOf:
        return [Link(sizes.node.inputs[0], range(tensor.ndim))]
    return []


def _channel_axes(rules: Mapping[Tensor, Rule]) -> set[TensorAxis]:
    """The axes whose chunks are merged, followed through the graph in both directions.

    Where no convolution or pooling tells the layout, a last axis that is read whole counts too.
    """
    neighbours: dict[TensorAxis, list[TensorAxis]] = {}
    channels = [axis for rule in rules.values() for axis in rule.channels]
    for tensor, rule in rules.items():
        for operand, follows, _ in rule.links:
            for number, axis in enumerate(follows):
                if axis is not None:
                    neighbours.setdefault((operand, number), []).append((tensor, axis))
                    neighbours.setdefault((tensor, axis), []).append((operand, number))
                elif 0 < number == operand.ndim - 1 and not rule.sum:
                    channels.append((operand, number))

    def reached_from(axes: Iterable[TensorAxis]) -> set[TensorAxis]:
        reached, pending = set[TensorAxis](), list(axes)
        while pending:
            if (axis := pending.pop()) not in reached:
                reached.add(axis)
                pending += neighbours.get(axis, ())
        return reached

    positions = (axis for rule in rules.values() for axis in rule.positions)
    return reached_from(channels) - reached_from(positions)
