"""Every buffer that generated code is handed is set against unmapped pages."""

import collections
import ctypes
import math
import mmap

import numpy as np
import pytest

from tests.cpu.forcing import ALGORITHMS, forced_session, promise_of, suitable
from tests.harness import Checker
from tests.oracle import Operands
from tests.processes import call_in_fresh_process, linux_only
from tfconv.engines.cpu import memory, work


def fenced(shape, dtype, at_end):
    """Zeros whose first or last byte borders on a page that faults when touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, inside + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for fence in (start, start + mmap.PAGESIZE + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, pages, mmap.PAGESIZE + at_end * (inside - size))


def check_between_fences(algorithm):
    layers = [
        suitable(algorithm),
        suitable(algorithm, extents=(3, 5), batch=1, padding="FULL"),
        suitable(algorithm, strides=(1, 2), channels_first=algorithm != "depthwise"),
        suitable(algorithm, dilations=(2, 3), dtype="float16"),
    ]
    checked = 0
    for at_end in (False, True):
        work.STACK_SCRATCH_BYTES = -1
        memory._ALIGNED_BYTES, memory._spare = 0, collections.deque(maxlen=0)
        memory.aligned = lambda shape, dtype, end=at_end: fenced(shape, dtype, end)
        checker = Checker(forced_session(algorithm), promise_of(algorithm))
        for layer in layers:
            operands = Operands(
                *(fenced(a.shape, a.dtype, at_end) for a in layer.normal_operands())
            )
            for placed, values in zip(operands, layer.normal_operands(), strict=True):
                placed[...] = values
            operands.x.flat[-1] = np.nan  # so that the guard's fallback runs too
            checked += len(checker.check(layer, operands, constant_filter=False))
    return checked


@linux_only
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_access_outside_the_buffers(algorithm):
    assert call_in_fresh_process(check_between_fences, algorithm) == 24
