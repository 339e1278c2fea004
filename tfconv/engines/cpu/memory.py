"""Memory for results, and the scratch that is kept from one job to the next."""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from tfconv.graph.memory import aligned

Allocator = Callable[[], np.ndarray]

_BYTES = np.dtype(np.uint8)
_ALIGNED_BYTES = 8192  # aligning a smaller array takes longer than it saves
_MAPPED_BYTES = 30 << 20  # from about here on, malloc maps fresh pages for every array
_KEPT_BYTES = 128 << 20

# Touching fresh pages takes as long as many a convolution, so scratch is reused. A buffer is out of
# this stack while in use, which makes it safe from other threads and from signal handlers alike.
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=4)


def _take(spare: collections.deque[np.ndarray]) -> np.ndarray:
    try:
        return spare.pop()
    except IndexError:
        return np.empty(0, _BYTES)


def borrow(size: int) -> np.ndarray:
    buffer = _take(_spare)
    return buffer if len(buffer) >= size else aligned((size,), _BYTES)


def give_back(buffer: np.ndarray) -> None:
    if len(buffer) <= _KEPT_BYTES:
        _spare.append(buffer)


def allocator(shape: tuple[int, ...], dtype: np.dtype) -> Allocator:
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED_BYTES:
        return functools.partial(np.empty, shape, dtype)
    if _MAPPED_BYTES <= size <= _KEPT_BYTES:
        return lambda: np.asarray(_Lease(size)).view(dtype).reshape(shape)
    return functools.partial(aligned, shape, dtype)


class _Lease:
    """The memory of a large result, which is kept for the next once its last view is gone."""

    _returned: ClassVar[collections.deque[np.ndarray]] = collections.deque(maxlen=1)

    def __init__(self, size: int) -> None:
        memory = _take(self._returned)
        self._memory = memory if size <= len(memory) < 1.25 * size else aligned((size,), _BYTES)
        self.__array_interface__ = self._memory[:size].__array_interface__
        weakref.finalize(self, self._returned.append, self._memory).atexit = False
