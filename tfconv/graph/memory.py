"""Refusing arrays that cannot fit, before the system grants the memory and kills us for it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
from pathlib import Path

import numpy as np

from tfconv.graph.errors import OutOfMemoryError

ALIGNMENT = 64

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ADDRESS_SPACE = 2**47


@functools.cache
def memory_limit() -> int:
    """Bytes of physical memory, or the container's allowance if that is less."""
    limits = [_ADDRESS_SPACE]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limit for limit in limits if limit > 0)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def out_of_memory(what: str, count: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{what} needs {format_bytes(count)}, but this machine has "
        f"{format_bytes(memory_limit())} of memory; check the sizes, or work in smaller pieces"
    )


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, dtype, memory, -address % ALIGNMENT)
