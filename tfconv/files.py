"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import reprlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tfconv.graph.errors import ArgumentTypeError

PathLike = str | os.PathLike[str]


def as_path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{what} must be a file's path, not {reprlib.repr(value)}")
    return Path(value)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it has been written."""
    path = path.parent.resolve(strict=True).joinpath(path.name).resolve()  # a link stays one
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
