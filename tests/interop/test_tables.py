"""Tables spelled out as arithmetic, against their own entries."""

import numpy as np
import pytest

import tfconv as tc
from tfconv.interop.tables import spelled_out
from tfconv.ops.tables import COORDINATES, ROUNDINGS, ResizeTable


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    ("sizes", "scale"), [([6, 4], None), ([5, 1], None), ([1, 3], None), ([5], 1.7), ([3], 0.5)]
)
def test_resize_positions(coordinates, sizes, scale):
    session = tc.Session(engine="numpy")
    for rounding in [None, *ROUNDINGS]:
        table = ResizeTable(coordinates, rounding, scale)
        spelled = spelled_out(table, [tc.constant(size, "int64") for size in sizes])
        np.testing.assert_array_equal(session.run(spelled), table.entries(sizes), strict=True)
