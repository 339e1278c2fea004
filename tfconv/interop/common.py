"""What every importer and exporter needs: its library, unique names, and a safe way to write."""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from tfconv.graph.errors import Error


class MissingExtraError(Error, ImportError):
    """A feature needs a library that tfconv does not install by default."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this feature needs the package {module.partition('.')[0]!r} ({error}); "
            f"install it with: pip install 'tfconv[{extra}]'",
            name=error.name,
        ) from error


class UniqueNames:
    """The names of one export. Users may give many tensors one name, which no format allows."""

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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it has been written."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
