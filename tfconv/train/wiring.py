"""The tensors of a training graph: the user's as edited, and the backward passes over them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import tfconv as tc
from tfconv.autodiff import backpropagate
from tfconv.engines.forking import cached_property
from tfconv.graph.cache import BoundedCache
from tfconv.graph.dtypes import is_floating
from tfconv.graph.editing import rebuilt
from tfconv.graph.op import Effect
from tfconv.graph.spec import compatible
from tfconv.graph.tensor import Node, Tensor, ordered
from tfconv.nn.layer import variables_behind
from tfconv.ops.array import ShapeOf
from tfconv.ops.sources import Constant
from tfconv.ops.state import Variable
from tfconv.ops.training import inference_form, statistics_of
from tfconv.train.naming import named_variables
from tfconv.train.optimizers import is_trainable, track

LOSS = "loss"
_BACKWARD_PASSES = 32


class Backward(NamedTuple):
    parameters: dict[Tensor, Tensor]  # the gradient of each trained variable
    others: list[Tensor]


class Wiring:
    def __init__(
        self, feeds: dict[str, Tensor], results: dict[str, Tensor], copies: Mapping[Tensor, Tensor],
        bound: Mapping[Tensor, Tensor],
    ) -> None:  # fmt: skip
        """`copies` leads from the user's tensors to those that are run, `bound` inputs included."""
        self.feeds, self.results, self.copies, self.bound = feeds, results, copies, bound
        self._fed = set(feeds.values())
        roots = [tensor.node for tensor in results.values() if tensor not in self._fed]
        self._nodes = nodes = ordered(roots, cut=self._fed)
        self._forward = {tensor for node in nodes for tensor in node.outputs} | self._fed
        called = [t for t in copies if t in variables_behind and copies[t] not in self._fed]
        models = sorted(map(variables_behind.__getitem__, called), key=len, reverse=True)
        loose = [node.output() for node in nodes if type(node.op) is Variable]
        self.variables = named_variables([models, loose])
        self.trainable = list(filter(is_trainable, self.variables.values()))
        # A frozen layer's statistics are behind a stopped gradient.
        tracked = (s for s in statistics_of(nodes) if type(s.variable.op) is Variable)
        # Linked graphs may each have a copy of one use of a layer, under the same name.
        self.statistics = list({(s.variable, s.value.name): s for s in tracked}.values())
        # Where the user's own gradients for results are fed.
        self.seeds = {
            name: tc.placeholder(tensor.dtype, tensor.spec.shape, "output_gradient")
            for name, tensor in results.items()
            if is_floating(tensor.dtype)
        }
        self._shapes: dict[Tensor, Tensor] = {}
        self._passes: BoundedCache[object, Backward] = BoundedCache(_BACKWARD_PASSES)

    @classmethod
    def edited(
        cls, feeds: dict[str, Tensor], results: dict[str, Tensor],
        bound: Mapping[Tensor, Tensor], stopped: Collection[Tensor],
    ) -> Wiring:  # fmt: skip
        """`bound` replaces some of the feeds."""

        def edit(old: Tensor, new: Tensor) -> Tensor:
            return tc.stop_gradient(new, old.name) if old in stopped else new

        sources = {tensor: edit(tensor, bound.get(tensor, tensor)) for tensor in feeds.values()}
        copies = rebuilt(results.values(), sources, edit)
        return cls(
            {name: tensor for name, tensor in feeds.items() if tensor not in bound},
            {name: copies[tensor] for name, tensor in results.items()},
            copies,
            bound,
        )

    def linked(self, other: Wiring) -> Wiring:
        """Both as one, where this one's outputs stand in for the other's feeds of their names."""
        joints = {t: self.results.get(name, t) for name, t in other.feeds.items() if name != LOSS}
        for old, new in joints.items():
            if old.dtype != new.dtype or not compatible(old.spec.shape, new.spec.shape):
                raise tc.ShapeError(f"link: {new!r} cannot stand in for {old!r}")
        joints |= {new: self.bound[old] for old, new in other.bound.items() if old in self.bound}
        known = {(node.name, node.op, node.inputs): node for node in self._nodes if node.inputs}

        def shared(_: Tensor, new: Tensor) -> Tensor:
            """What both graphs have edited alike is computed once."""
            return known.get((new.node.name, new.op, new.node.inputs), new.node).output(new.index)

        copies = rebuilt(other.results.values(), joints, shared)
        results = {name: copies[tensor] for name, tensor in other.results.items()}
        feeds = {name: t for name, t in other.feeds.items() if name not in self.results}
        for ours, theirs in ((self.feeds, feeds), (self.results, results)):
            for name in ours.keys() & theirs.keys() - {LOSS}:
                if ours[name] is not theirs[name]:
                    raise tc.ArgumentError(f"link: {name!r} is a different tensor in each graph")
        if LOSS in results and LOSS in self.results:
            first = tc.reduce_sum(self.results[LOSS])
            second = tc.reduce_sum(results[LOSS])
            results[LOSS] = first + tc.cast(second, first.dtype)
        moved = {old: copies.get(new, new) for old, new in other.copies.items()}
        # A tensor that the graphs compute in two ways has no one gradient.
        agreed = {
            old: new for old, new in {**moved, **self.copies}.items() if moved.get(old, new) is new
        }
        bound = {**other.bound, **self.bound}
        return Wiring(self.feeds | feeds, self.results | results, agreed, bound)

    def step(self, update: Node) -> Node:
        """An optimizer's update, with those of the running statistics."""
        whole = tc.group(update, track(self.statistics))
        return tc.group(self.with_bound_inputs(whole.inputs))

    def with_bound_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For what is built outside the graph, such as a learning rate, but reads its inputs."""
        copies = rebuilt(tensors, {**{tensor: tensor for tensor in self._forward}, **self.bound})
        return [copies[tensor] for tensor in tensors]

    @cached_property
    def inference(self) -> dict[str, Tensor]:
        copies = rebuilt(self.results.values(), {t: t for t in self._fed}, inference_form)
        return {name: copies[tensor] for name, tensor in self.results.items()}

    def predictable(self, fed: Iterable[Tensor]) -> dict[str, Tensor]:
        """The results in inference that need no other feeds, or all if there is none."""
        absent = self._fed.difference(fed)
        found = {
            name: t for name, t in self.inference.items() if absent.isdisjoint(self._needs[name])
        }
        return found or self.inference

    @cached_property
    def _needs(self) -> dict[str, set[Tensor]]:
        return {
            name: {root, *(t for node in ordered([root.node], self._fed) for t in node.inputs)}
            & self._fed
            for name, root in self.inference.items()
        }

    def backward(self, seeded: Iterable[str] = (), of: Sequence[Tensor] = ()) -> Backward:
        """From the loss and from the results that are `seeded`, to the parameters and to `of`."""
        key = frozenset(seeded), tuple(of)
        return self._passes.get(key) or self._passes.put(key, self._differentiate(*key))

    def targets(self, seeded: Collection[str]) -> list[tuple[Tensor, Tensor | None]]:
        """The results that gradients start from, each with its seed, or None for ones."""
        names = [name for name in self.results if name == LOSS or name in seeded]
        if not names:
            raise tc.ArgumentError("the graph has no loss, so it needs output_gradients")
        return [(self.results[n], self.seeds[n] if n in seeded else None) for n in names]

    def _differentiate(self, seeded: Collection[str], of: Sequence[Tensor]) -> Backward:
        results, seeds = zip(*self.targets(seeded), strict=True)
        trainable = self.trainable
        totals = backpropagate(results, [*trainable, *of], seeds, cut=self._fed)
        parameters = {variable: totals[variable] for variable in trainable if variable in totals}
        others = [totals[tensor] if tensor in totals else tc.zeros_like(tensor) for tensor in of]
        kept = {tensor: tensor for tensor in self._forward}
        copies = rebuilt([*parameters.values(), *others], kept, self._with_shared_shapes)
        return Backward({v: copies[g] for v, g in parameters.items()}, [copies[g] for g in others])

    def _with_shared_shapes(self, _: Tensor, tensor: Tensor) -> Tensor:
        """All passes ask for a shape through one tensor, which is saved in its array's place."""
        if type(tensor.op) is ShapeOf and tensor.node.inputs[0] in self._forward:
            return self._shapes.setdefault(tensor.node.inputs[0], tensor)
        return tensor

    @cached_property
    def saved(self) -> list[Tensor]:
        """What the forward pass computes and any backward pass or update reads."""
        inputs = [tensor for tensor in self.feeds.values() if is_floating(tensor.dtype)]
        gradients = self.backward(self.seeds, inputs)
        at_hand = self._forward | set(self._shapes.values())
        roots = [g.node for g in (*gradients.parameters.values(), *gradients.others)]
        read = [t for node in ordered(roots, cut=at_hand) for t in node.inputs if t in at_hand]
        # Whichever gradients are asked for, they must see the same draws.
        read += [node.output() for node in self._nodes if node.op.effect is Effect.RANDOM]
        read += [statistic.value for statistic in self.statistics]
        return [
            tensor
            for tensor in dict.fromkeys(read)
            if type(tensor.op) not in (Constant, Variable) and tensor not in self._fed
        ]
