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
