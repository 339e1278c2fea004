"""Node names and name scopes."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

from tfconv.graph.errors import ArgumentError, ArgumentTypeError

_prefix = contextvars.ContextVar("name_scope", default="")
_serial_numbers = itertools.count()


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Prefixes "name/" to the name of every op that this thread builds inside the block."""
    token = _prefix.set(f"{node_name('name_scope', name or '')}/")
    try:
        yield
    finally:
        _prefix.reset(token)


def node_name(kind: str, name: str | None) -> str:
    """The user's name, or else a numbered one, inside the current scope."""
    if name is None:
        name = f"{kind}_{next(_serial_numbers)}"
    elif not isinstance(name, str):
        raise ArgumentTypeError(f"{kind}: name must be a string, not {name!r}")
    elif not name or ":" in name:
        raise ArgumentError(f"{kind}: name must be non-empty and have no ':', unlike {name!r}")
    return _prefix.get() + name


class UniqueNames:
    """The names in one file. Users may give many tensors one name, which no format allows."""

    def __init__(self) -> None:
        # Each name taken, and the last suffix tried on it, so that repeats cost constant time.
        self._suffixes: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, or else `wanted_1`, `wanted_2` and so on."""
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name
