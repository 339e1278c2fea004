"""The kernel cache on disk. It only saves time, so no failure of it is an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

MOST_FILES = 4096  # a few kilobytes each
_CHECKSUM_BYTES = 32


def read(key: str) -> bytes | None:
    """The object code stored under a key, unless it is missing or damaged."""
    try:
        content = (_folder() / key).read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_BYTES]
    code = content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = _folder()
        descriptor, draft = tempfile.mkstemp(dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            Path(draft).replace(folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)
        _prune(folder)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _folder() -> Path:
    root = os.environ.get("TFCONV_CACHE_DIR") or platformdirs.user_cache_dir("tfconv")
    folder = Path(root).expanduser() / "tfconv-kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # What is read here gets executed, so nobody else may be able to put it here.
    if hasattr(os, "geteuid"):
        status = folder.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"{folder} is not private")
    return folder


def _prune(folder: Path) -> None:
    with os.scandir(folder) as listing:
        entries = list(listing)
    if len(entries) > MOST_FILES:
        entries.sort(key=lambda entry: entry.stat().st_mtime)
        for entry in entries[: len(entries) // 2]:
            Path(entry).unlink(missing_ok=True)
