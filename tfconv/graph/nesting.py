"""Fetches and results come in lists, tuples and dicts, nested in any way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tfconv.graph.errors import ArgumentError, ArgumentTypeError
from tfconv.graph.names import UniqueNames
from tfconv.graph.tensor import Tensor

Tensors = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def flatten(nest: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, nest)
    return leaves


def unflatten(template: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), template)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        items = [map_leaves(function, item) for item in nest]
        if isinstance(nest, list):
            return items
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    return function(nest)


def named_tensors(tensors: Tensors, what: str, names: UniqueNames) -> dict[str, Tensor]:
    """By a dict's keys, or else by their own names, made unique."""
    listed = tensors if isinstance(tensors, list | tuple) else [tensors]
    pairs = tensors.items() if isinstance(tensors, Mapping) else [(None, t) for t in listed]
    named = {}
    for given, tensor in pairs:
        if not isinstance(tensor, Tensor) or not isinstance(given, str | None) or given == "":
            raise ArgumentTypeError(
                f"{what} must be a tensor, a list of them or a dict of them by name"
            )
        name = names.claim(given or tensor.name)
        if given not in (None, name):
            raise ArgumentError(f"{what}: the name {given!r} is already taken")
        named[name] = tensor
    return named
