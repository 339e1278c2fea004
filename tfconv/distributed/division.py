"""Dividing a training step at its totals: the sums, maxima and minima over the batch.

Workers compute each shard's totals. The client combines them and goes on to the loss, so that
means, sums, regularisers and ratios of sums all come out as they do in one process.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import tfconv as tc
from tfconv.autodiff import backpropagate
from tfconv.distributed.replica import Parts, Replica
from tfconv.distributed.samples import Samples, value_nodes
from tfconv.graph.dtypes import is_floating
from tfconv.graph.editing import rebuilt
from tfconv.graph.nesting import flatten, map_leaves
from tfconv.graph.op import Effect
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Tensor, apply
from tfconv.lowering.lower import lower
from tfconv.ops.random import RandomUniform
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import extents
from tfconv.ops.state import variables_of
from tfconv.ops.training import InTraining
from tfconv.train.optimizers import Optimizer
from tfconv.train.wiring import Wiring


class Division:
    """The client's part of a step, and the `replica` for the workers'."""

    def __init__(
        self, wiring: Wiring, optimizer: Optimizer, seeded: Collection[str],
        fed: Sequence[Tensor], batched: Mapping[Tensor, Sequence[int]],
    ) -> None:  # fmt: skip
        """`batched` has those of the `fed` tensors that are cut, and the shape of one row."""
        self.fed, self._rows_of = fed, next(iter(batched))
        objectives = [
            tc.reduce_sum(y if seed is None else y * seed) for y, seed in wiring.targets(seeded)
        ]
        statistics = [statistic.value for statistic in wiring.statistics]
        roots = [*objectives, *wiring.results.values(), *statistics]
        self.is_random = bool(lower(roots, fed).program.step)  # which also reports missing feeds
        copies = rebuilt(roots, {tensor: tensor for tensor in fed}, _training_form)
        self._samples = samples = Samples([copies[root] for root in roots], batched)
        results = {name: copies[tensor] for name, tensor in wiring.results.items()}

        # The results with a row for each sample, and the axes to join their shards on.
        self.axes = {n: samples.batch_axis(t) for n, t in results.items() if samples.has_rows(t)}
        ends = [copies[each] for each in objectives]
        ends += [tensor for name, tensor in results.items() if name not in self.axes]
        totals = self._totals(ends)
        # Where the client feeds each total, with the shards' one after another on a first axis.
        self.stacks = [tc.placeholder(t.dtype, [None, *t.spec.shape]) for t in totals]
        stack_of = dict(zip(totals, self.stacks, strict=True))
        combined = {total: _combined(total, stack) for total, stack in stack_of.items()}
        head = rebuilt(ends, {tensor: tensor for tensor in fed} | combined)
        self.results = {name: head[t] for name, t in results.items() if name not in self.axes}

        sources = [*wiring.trainable, *(each for each in self.stacks if is_floating(each.dtype))]
        slopes = backpropagate([head[copies[each]] for each in objectives], sources, cut=fed)
        sloped = [total for total in totals if stack_of[total] in slopes]
        self.seeds = [slopes[stack_of[total]] for total in sloped]
        # Unless the loss is linear in the totals, they must be known before the backward pass.
        read = {tensor for node in value_nodes(self.seeds, fed) for tensor in node.outputs}
        is_sized = all(is_known(total.spec.shape) for total in totals)
        self.takes_two_rounds = not (is_sized and read.isdisjoint(self.stacks))

        rows = [results[name] for name in self.axes]
        self.replica = self._replica(
            wiring.trainable, Parts(totals, rows, [copies[each] for each in statistics]), sloped
        )
        # Where the client feeds the sums of the replica's summands.
        self.sums = [tc.placeholder(v.dtype, v.spec.shape) for v in self.trained] + statistics
        gradients = {v: slopes[v] for v in wiring.trainable if v in slopes}
        for v, of_shards in zip(self.trained, self.sums, strict=False):
            gradients[v] = gradients[v] + of_shards if v in gradients else of_shards
        self.update = wiring.step(optimizer.apply(gradients))

    def _totals(self, ends: Sequence[Tensor]) -> list[Tensor]:
        """Those that the ends read with no other in between."""
        tensors = (t for node in value_nodes(ends, self.fed) for t in node.outputs)
        totals = set(filter(self._samples.is_total, tensors))
        nodes = value_nodes(ends, {*self.fed, *totals})
        read = [*ends, *(tensor for node in nodes for tensor in node.inputs)]
        return [tensor for tensor in dict.fromkeys(read) if tensor in totals]

    def _replica(
        self, trainable: Sequence[Tensor], forward: Parts[Tensor], sloped: Sequence[Tensor]
    ) -> Replica:
        seeds = [tc.placeholder(total.dtype, total.spec.shape) for total in sloped]
        first, share = tc.placeholder("int64", []), tc.placeholder("float64", [])
        gradients = backpropagate(sloped, trainable, seeds, cut=self.fed)
        trained = {v: gradients[v] for v in trainable if v in gradients}
        statistics = (each * tc.cast(share, each.dtype) for each in forward.summands)
        results = forward._replace(summands=[*trained.values(), *statistics])
        self.trained = list(trained)
        self.frozen = [v for v in variables_of(flatten(results)) if v not in trained]
        # With placeholders for the variables, their first values need not travel.
        sources = [*self.frozen, *self.trained, *self.fed]
        fed = {tensor: tc.placeholder(tensor.dtype, tensor.spec.shape) for tensor in sources}

        def drawn_as_in_one_process(old: Tensor, new: Tensor) -> Tensor:
            if new.op.effect is not Effect.RANDOM or not self._samples.has_rows(old):
                return new
            assert type(new.op) is RandomUniform
            per_row = math.prod(extents(new)) // tc.maximum(tc.shape(fed[self._rows_of])[0], 1)
            return apply(new.op, [*new.node.inputs[:2], first * per_row]).output()

        copies = rebuilt(flatten(results), fed, drawn_as_in_one_process)
        return Replica([*fed.values(), first, share, *seeds], map_leaves(copies.get, results))


def _training_form(_: Tensor, copy: Tensor) -> Tensor:
    return copy.node.inputs[0] if type(copy.op) is InTraining else copy


def _combined(total: Tensor, stack: Tensor) -> Tensor:
    assert type(total.op) is Reduce
    return apply(Reduce(total.op.function, (0,), keepdims=False), [stack]).output()
