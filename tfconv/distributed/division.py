"""Dividing a training step at its totals: the sums, maxima and minima over the batch.

Workers compute each shard's totals. The client combines them and goes on to the loss, so that
means, sums, regularisers and ratios of sums all come out as they do in one process.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import tfconv as tc
from tfconv.autodiff import backpropagate
from tfconv.distributed.replica import Inputs, Parts, Replica
from tfconv.distributed.samples import Samples, value_nodes
from tfconv.graph.dtypes import is_floating
from tfconv.graph.editing import rebuilt
from tfconv.graph.nesting import flatten, map_leaves
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Tensor, apply, ordered
from tfconv.lowering.lower import lower
from tfconv.ops.random import RandomUniform
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import extents
from tfconv.ops.state import variables_of
from tfconv.ops.training import InTraining, statistics_of
from tfconv.train.optimizers import Optimizer
from tfconv.train.wiring import Wiring


class Division:
    """The client's part of a step, and the `replica` for the workers'."""

    def __init__(
        self, wiring: Wiring, optimizer: Optimizer, results: Mapping[str, Tensor],
        seeded: Collection[str], fed: Sequence[Tensor], batched: Mapping[Tensor, Sequence[int]],
    ) -> None:  # fmt: skip
        """`batched` has those of the `fed` tensors that are cut, and the shape of one row."""
        self.fed, self._rows_of = fed, next(iter(batched))
        targets = wiring.targets(seeded)
        objectives = [tc.reduce_sum(y if seed is None else y * seed) for y, seed in targets]
        tracked = [statistic.value for statistic in wiring.statistics]
        roots = [*objectives, *results.values(), *tracked]
        self.is_random = bool(lower(roots, fed).program.step)  # which also reports missing feeds
        copies = rebuilt(roots, {tensor: tensor for tensor in fed}, _training_form)
        statistics = statistics_of(ordered((root.node for root in roots), cut=fed))
        self._samples = samples = Samples(
            [copies[root] for root in roots], batched, {copies[each.value] for each in statistics}
        )
        results = {name: copies[tensor] for name, tensor in results.items()}
        objectives = [copies[each] for each in objectives]

        # The results with rows, and the axes to join their shards on.
        self.axes = {name: samples.axes(t)[0] for name, t in results.items() if samples.has_rows(t)}
        ends = [*objectives, *(t for name, t in results.items() if name not in self.axes)]
        totals = self._totals(ends)
        ties = {total: _ties(total) for total in totals if _function(total) != "sum"}
        # Where the client feeds each total, with the shards' one after another on a first axis.
        stacks = {
            t: tc.placeholder(t.dtype, [None, *t.spec.shape]) for t in (*totals, *ties.values())
        }
        self.stacks = list(stacks.values())
        combined = {total: _combined(total, stacks[total]) for total in totals}
        head = rebuilt(ends, {tensor: tensor for tensor in fed} | combined)
        self.results = {name: head[t] for name, t in results.items() if name not in self.axes}

        smooth = [stacks[total] for total in totals if is_floating(total.dtype)]
        slopes = backpropagate([head[y] for y in objectives], [*wiring.trainable, *smooth], cut=fed)
        seeds = {total: slopes[stacks[total]] for total in totals if stacks[total] in slopes}
        for total in seeds.keys() & ties:
            is_tied = tc.equal(stacks[total], combined[total])
            seeds[total] = _shared(seeds[total], tc.where(is_tied, stacks[ties[total]], 0))
        self.seeds = list(seeds.values())
        # Unless the loss is linear in the totals, they must be known before the backward pass.
        read = {tensor for node in value_nodes(self.seeds, fed) for tensor in node.outputs}
        is_sized = all(is_known(total.spec.shape) for total in totals)
        self.takes_two_rounds = not (is_sized and read.isdisjoint(self.stacks))

        given = [tc.placeholder(total.dtype, total.spec.shape) for total in seeds]
        of_shard = backpropagate(list(seeds), wiring.trainable, given, cut=fed)
        of_shard = {v: of_shard[v] for v in wiring.trainable if v in of_shard}
        rows = [results[name] for name in self.axes]
        means = [copies[each] for each in tracked]
        parts = Parts(list(stacks), rows, list(of_shard.values()), means)
        self.trained = list(of_shard)
        self.frozen = [v for v in variables_of(flatten(parts)) if v not in of_shard]
        self.replica = self._replica(parts, given)

        # Where the client feeds the sums of the shards' gradients, and their statistics' means.
        self.gradients = [tc.placeholder(v.dtype, v.spec.shape) for v in self.trained]
        self.statistics = tracked
        whole = {v: slopes[v] for v in wiring.trainable if v in slopes}
        for v, gradient in zip(self.trained, self.gradients, strict=True):
            whole[v] = whole[v] + gradient if v in whole else gradient
        self.update = wiring.step(optimizer.apply(whole))

    def _totals(self, ends: Sequence[Tensor]) -> list[Tensor]:
        """Those that the ends read with no other in between."""
        tensors = (t for node in value_nodes(ends, self.fed) for t in node.outputs)
        totals = set(filter(self._samples.is_total, tensors))
        nodes = value_nodes(ends, {*self.fed, *totals})
        read = [*ends, *(tensor for node in nodes for tensor in node.inputs)]
        return [tensor for tensor in dict.fromkeys(read) if tensor in totals]

    def _replica(self, parts: Parts[Tensor], seeds: list[Tensor]) -> Replica:
        """With placeholders for the variables, whose first values so need not travel."""
        sources = [*self.frozen, *self.trained, *self.fed]
        fed = {tensor: tc.placeholder(tensor.dtype, tensor.spec.shape) for tensor in sources}
        first = tc.placeholder("int64", [])
        batch = tc.placeholder("int64", [])
        rows = tc.maximum(tc.shape(fed[self._rows_of])[0], 1)

        def drawn_as_in_one_process(old: Tensor, new: Tensor) -> Tensor:
            if type(new.op) is not RandomUniform or not self._samples.has_rows(old):
                return new
            (axis,), sizes = self._samples.axes(old), extents(new)
            own_sizes, key, zero = new.node.inputs
            if axis == 0:
                return apply(new.op, [own_sizes, key, first * (math.prod(sizes) // rows)]).output()
            # A shard's cells are not adjacent among the batch's, so it draws them all.
            count, per_row = sizes[axis], sizes[axis] // rows
            sizes[axis] = per_row * batch
            drawn = apply(new.op, [tc.stack(sizes), key, zero]).output()
            return drawn[(slice(None),) * axis + (slice(first * per_row, first * per_row + count),)]

        copies = rebuilt(flatten(parts), fed, drawn_as_in_one_process)
        return Replica(
            Inputs(list(fed.values()), first, batch, seeds), map_leaves(copies.get, parts)
        )


def _training_form(_: Tensor, copy: Tensor) -> Tensor:
    return copy.node.inputs[0] if type(copy.op) is InTraining else copy


def _function(total: Tensor) -> str:
    assert type(total.op) is Reduce
    return total.op.function


def _combined(total: Tensor, stack: Tensor) -> Tensor:
    return apply(Reduce(_function(total), (0,), keepdims=False), [stack]).output()


def _ties(total: Tensor) -> Tensor:
    """How many of a shard's cells have its maximum or minimum."""
    (x,), op = total.node.inputs, total.op
    assert type(op) is Reduce
    extreme = total if op.keepdims else tc.expand_dims(total, op.axes)
    return tc.reduce_sum(tc.equal(x, extreme), op.axes, op.keepdims)


def _shared(slopes: Tensor, ties: Tensor) -> Tensor:
    """Tied cells share a gradient equally, however they are spread over the shards."""
    shares = ties / tc.reduce_sum(ties, 0, keepdims=True)
    return tc.reduce_sum(slopes, 0, keepdims=True) * tc.cast(shares, slopes.dtype)
