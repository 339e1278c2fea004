"""Importing the library that an optional feature needs."""

from __future__ import annotations

import importlib
from types import ModuleType

from tfconv.graph.errors import MissingExtraError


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
