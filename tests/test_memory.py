"""Scratch does not grow with the input, and every cache is bounded."""

import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import pytest

import tfconv as tc
from tests.harness import compute
from tests.oracle import PRIMITIVES, Layer
from tests.processes import call_in_fresh_process, linux_only

pytestmark = [linux_only, pytest.mark.host]

MEBIBYTE = 2**20


def resident_bytes(field="VmRSS"):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])


def scratch_bytes(layer, primitive):
    """Peak memory of one run beyond its operands and its result."""
    small = attrs.evolve(layer, extents=tuple(extent // 8 for extent in layer.extents))
    operands = layer.operands(lambda shape: np.ones(shape, layer.dtype))
    with tc.Session(threads=2) as session:
        compute(session, small, primitive, small.operands(np.ones))  # Loads the code generator.
        before = resident_bytes()
        result = compute(session, layer, primitive, operands)
        return resident_bytes("VmHWM") - before - result.nbytes


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize(
    "layer",
    [
        Layer((1024, 1024), (3, 3), 32, 32),
        Layer((1024, 1024), (3, 3), 32, 32, channels_first=True),
        Layer((2**25,), (257,)),
    ],
    ids=["channels-last", "channels-first", "long-signal"],
)
def test_scratch_is_smaller_than_a_copy_of_the_input(layer, primitive):
    assert np.prod(layer.input_shape) * 4 == 128 * MEBIBYTE
    assert call_in_fresh_process(scratch_bytes, layer, primitive) < 64 * MEBIBYTE


def growth_over_new_lengths(options, count):
    """The bytes and Python objects that `count` lengths add, after as many have filled caches."""
    signal = np.ones((1, 100 + 2 * count, 1), "float32")
    x = tc.placeholder("float32", [1, None, 1])
    y = tc.conv1D(x, np.ones((3, 1, 1), "float32"))
    lengths = np.random.default_rng(0).permutation(np.arange(100, signal.size))
    usage = []
    with tc.Session(**options) as session, ThreadPoolExecutor(4) as pool:
        compiled = session.compile(y, [x])

        def run_each(lengths):
            for length in lengths:
                piece = signal[:, :length]
                result = compiled(piece) if length % 2 else session.run(y, {x: piece})
                assert result.sum() == 3 * (length - 2)

        for half in lengths.reshape(2, 4, -1):
            list(pool.map(run_each, half))
            gc.collect()
            # A full cache drops a quarter of its entries at once, so look for the low point.
            objects = []
            for length in lengths[:800]:
                run_each([length])
                objects.append(sys.getallocatedblocks())
            usage.append(np.array([resident_bytes(), min(objects)]))
    return usage[1] - usage[0]


def test_memory_levels_off_over_thousands_of_lengths(session_options):
    count = 3000
    resident, objects = call_in_fresh_process(growth_over_new_lengths, session_options, count)
    assert resident < 8 * MEBIBYTE
    assert objects < count


def growth_over_discarded_filters(options, count):
    image = np.ones((1, 4, 4, 192), "float32")
    usage = []
    with tc.Session(**options) as session:
        for value in range(count):
            session.run(tc.conv2D(image, np.full((3, 3, 192, 192), value, "float32")))
            usage.append(resident_bytes())
    return usage[-1] - usage[0]


def test_a_discarded_constant_takes_its_packed_copy_with_it(session_options):
    # The filters come to 250 MiB.
    growth = call_in_fresh_process(growth_over_discarded_filters, session_options, 200)
    assert growth < 50 * MEBIBYTE
