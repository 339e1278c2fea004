"""The mark on a tensor that is computed one way in training and another way in inference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import Passthrough


class Statistic(NamedTuple):
    """A training step moves `variable` toward `value`, keeping the share `momentum` of it."""

    variable: Tensor
    value: Tensor
    momentum: float


@attrs.frozen
class InTraining(Passthrough):
    """The other operands are the result in inference, and then pairs of a variable and a value."""

    momentum: float = 0.0


def in_training(
    result: Tensor, in_inference: Tensor, statistics: Mapping[Tensor, Tensor] | None = None,
    momentum: float = 0.0, name: str | None = None,
) -> Tensor:  # fmt: skip
    pairs = (tensor for pair in (statistics or {}).items() for tensor in pair)
    return apply(InTraining(momentum), [result, in_inference, *pairs], name).output()


def statistics_of(nodes: Sequence[Node]) -> Iterator[Statistic]:
    for node in nodes:
        if type(node.op) is InTraining:
            for variable, value in zip(node.inputs[2::2], node.inputs[3::2], strict=True):
                yield Statistic(variable, value, node.op.momentum)


def inference_form(_: Tensor, copy: Tensor) -> Tensor:
    """An edit for `rebuilt`."""
    return copy.node.inputs[1] if type(copy.op) is InTraining else copy
