"""Names for variables that come out the same when a model is built again."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tfconv.graph.errors import ArgumentError
from tfconv.graph.names import UniqueNames
from tfconv.graph.tensor import Tensor
from tfconv.nn.layer import Layer
from tfconv.ops.state import as_variable

# A layer or a variable, or a list or a dict of them.
Variables = Layer | Tensor | Iterable[Any]


def listed_variables(variables: Variables) -> list[Tensor]:
    return list(named_variables(variables).values())


def named_variables(variables: Variables) -> dict[str, Tensor]:
    """By a dict's keys, a layer's paths or their own names.

    Repeated names get _1, _2 and so on, in the order that the variables were made.
    """
    wanted: dict[Tensor, str] = {}
    for name, variable in _pairs(variables):
        wanted.setdefault(variable, name)
    unique = UniqueNames()
    by_age = sorted(wanted, key=lambda v: as_variable(v, "each").serial)
    names = {variable: unique.claim(wanted[variable]) for variable in by_age}
    return {names[variable]: variable for variable in wanted}


def _pairs(item: Any) -> Iterable[tuple[str, Tensor]]:
    if isinstance(item, Layer):
        if not item.is_built:
            raise ArgumentError(f"{item!r} has no variables until it is first called")
        yield from item.variables.items()
    elif isinstance(item, Mapping):
        for key, value in item.items():
            is_named = isinstance(value, Tensor)
            yield from ((str(key) if is_named else f"{key}/{n}", v) for n, v in _pairs(value))
    elif isinstance(item, Iterable) and not isinstance(item, Tensor | str):
        # A slice of a `Sequential` may hold functions.
        parts = (each for each in item if isinstance(each, Layer) or not callable(each))
        yield from (pair for each in parts for pair in _pairs(each))
    else:
        as_variable(item, "each variable")
        # An automatic name's number counts all the ops that the process has built.
        yield re.sub(r"(?<![^/])variable_\d+$", "variable", item.name), item
