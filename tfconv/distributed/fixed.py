"""The tensors whose values are known before any chunk is read."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

import tfconv as tc
from tfconv.graph.op import Effect
from tfconv.graph.spec import is_known, known
from tfconv.graph.tensor import Tensor, ordered
from tfconv.ops.sources import Constant, Placeholder
from tfconv.ops.tables import Table


def is_fixed(tensor: Tensor) -> bool:
    """Whether it is a constant, or follows from sizes alone. No tile computes such a tensor."""
    if isinstance(tensor.op, Table):
        return is_known(tensor.node.inputs[0].spec.values)
    return type(tensor.op) is Constant or is_known(tensor.spec.values)


def fixed_value(tensor: Tensor) -> np.ndarray:
    if type(op := tensor.op) is Constant:
        return op.snapshot.array
    if isinstance(op, Table):
        return op.entries(known(tensor.node.inputs[0].spec.values or ()))
    return tensor.spec.entries().astype(tensor.dtype)


def value_without_feeds(tensor: Tensor) -> np.ndarray | None:
    if is_fixed(tensor):
        return fixed_value(tensor)
    ops = (each.op for each in computed_for([tensor]))
    if any(type(op) is Placeholder or op.effect is not Effect.PURE for op in ops):
        return None
    value: np.ndarray = tc.Session("numpy").run(tensor)
    return value


def computed_for(results: Iterable[Tensor], sources: Container[Tensor] = ()) -> list[Tensor]:
    """What has to be computed to get from the sources to the results, in order."""
    given = _Given(sources)
    nodes = ordered((each.node for each in results if each not in given), cut=given)
    return [tensor for node in nodes for tensor in node.outputs]


class _Given:
    def __init__(self, sources: Container[Tensor]) -> None:
        self._sources = sources

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._sources or (isinstance(tensor, Tensor) and is_fixed(tensor))
