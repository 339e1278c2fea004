"""The reuse of large results' memory."""

import numpy as np

from tfconv.engines.cpu import memory

allocate = memory.allocator((9, 1 << 20), np.dtype(np.float32))


def test_memory_is_reused_once_its_result_is_gone():
    address = allocate().ctypes.data
    assert allocate().ctypes.data == address


def test_any_view_keeps_the_memory_its_own():
    view = allocate()[3, ::2]
    view[:] = 1
    allocate().fill(2)
    assert (view == 1).all()
