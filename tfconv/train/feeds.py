"""Matching the arrays that a training graph is given with its tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import tfconv as tc
from tfconv.graph.arrays import as_array
from tfconv.graph.spec import compatible
from tfconv.graph.tensor import Tensor
from tfconv.ops.array import as_floating
from tfconv.ops.sources import snapshot_of
from tfconv.train.wiring import Wiring

# Arrays by name, or by the tensor of that name.
Feeds = Mapping[Any, ArrayLike]


def by_tensor(named: Mapping[str, Tensor], values: Feeds | None, what: str) -> dict[Tensor, Any]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise tc.ArgumentTypeError(f"{what} must be a dict with some of the keys {list(named)}")
    for key in values:
        if key not in named and key not in named.values():
            raise tc.ArgumentError(f"{what}: {key!r} is not one of {list(named)}")
    return {named.get(key, key): value for key, value in values.items()}


def fed_tensors(wiring: Wiring, feeds: Feeds | None) -> dict[Tensor, Any]:
    return by_tensor(wiring.feeds, feeds, "feeds")


def seeds_for(wiring: Wiring, gradients: Feeds | None) -> tuple[frozenset[str], dict[Tensor, Any]]:
    """The names of the results that are given gradients, and the feeds for those."""
    if isinstance(gradients, Mapping):
        names = {tensor: name for name, tensor in wiring.results.items()}
        gradients = {names.get(wiring.copies.get(k, k), k): v for k, v in gradients.items()}
    seeds = by_tensor(wiring.seeds, gradients, "output_gradients")
    return frozenset(gradients or ()), seeds


def bound_inputs(
    inputs: Mapping[str, Tensor], constants: Feeds | None, trainable: Feeds | None
) -> dict[Tensor, Tensor]:
    """The constants and variables that take the place of some inputs."""
    names = {tensor: name for name, tensor in inputs.items()}

    def constant(tensor: Tensor, value: ArrayLike) -> Tensor:
        what = f"TrainingGraph: the value for {names[tensor]!r}"
        given = snapshot_of(as_array(value, what), tensor.dtype, what)
        if not compatible(given.spec.shape, tensor.spec.shape):
            raise tc.ShapeError(f"{what} is {given.spec}, but that input is {tensor.spec}")
        return given

    bound = {
        t: constant(t, value) for t, value in by_tensor(inputs, constants, "constants").items()
    }
    for tensor, value in by_tensor(inputs, trainable, "trainable_inputs").items():
        initial = as_floating(constant(tensor, value), "TrainingGraph: a trainable input")
        bound[tensor] = tc.variable(initial, names[tensor])
    return bound


def stand_in(tensor: Tensor, value: ArrayLike) -> ArrayLike:
    """An array that is planned for like this one, but keeps no batch alive."""
    if tensor.spec.may_hold_values:
        return copy.copy(value)
    return np.broadcast_to(np.zeros((), tensor.dtype), np.shape(value))
