"""Fetches and results come in lists, tuples and dicts, nested in any way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any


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
