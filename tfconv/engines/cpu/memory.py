"""Memory for results, and the scratch that is kept from one job to the next."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np

from tfconv.engines.cpu.machine import CACHE_LINE

Allocator = Callable[[], np.ndarray]

_BYTES = np.dtype(np.uint8)
_ALIGNED_BYTES = 8192  # aligning a smaller array takes longer than it saves
_KEPT_BYTES = 128 << 20

# Touching fresh pages takes as long as many a convolution, so scratch is reused. A buffer is out of
# this stack while in use, which makes it safe from other threads and from signal handlers alike.
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=4)


def borrow(size: int) -> np.ndarray:
    try:
        buffer = _spare.pop()
    except IndexError:
        return aligned((size,), _BYTES)
    return buffer if len(buffer) >= size else aligned((size,), _BYTES)


def give_back(buffer: np.ndarray) -> None:
    if len(buffer) <= _KEPT_BYTES:
        _spare.append(buffer)


def allocator(shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool = False) -> Allocator:
    if math.prod(shape) * dtype.itemsize < _ALIGNED_BYTES:
        return functools.partial(np.zeros if zeroed else np.empty, shape, dtype)
    return functools.partial(aligned, shape, dtype, zeroed=zeroed)


def aligned(shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool = False) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    allocate = np.zeros if zeroed else np.empty
    memory = allocate(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, dtype, memory, -address % CACHE_LINE)
