import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfconv as tc
from tests.frontend.doubles import ramp
from tfconv.ops import reference
from tfconv.ops.geometry import Axis, Convolution, Geometry, Primitive

axes = st.builds(
    Axis,
    extent=st.integers(0, 6),
    taps=st.integers(1, 3),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    before=st.integers(-1, 4),
    after=st.integers(-1, 4),
)
geometries = st.builds(
    Geometry,
    batch=st.integers(1, 3),
    axes=st.lists(axes, min_size=1, max_size=3).map(tuple),
    groups=st.integers(1, 3),
    in_channels=st.integers(1, 2),
    out_channels=st.integers(1, 2),
    channels_first=st.booleans(),
)


def plain_loop(geometry, x, w):
    y = np.zeros(geometry.output_shape)
    x_last, y_last = (np.moveaxis(a, 1, -1) if geometry.channels_first else a for a in (x, y))
    for output, tap in itertools.product(np.ndindex(y_last.shape[1:-1]), np.ndindex(w.shape[:-2])):
        steps = zip(geometry.axes, output, tap, strict=True)
        cell = [o * axis.stride + j * axis.dilation - axis.before for axis, o, j in steps]
        if all(0 <= i < axis.extent for i, axis in zip(cell, geometry.axes, strict=True)):
            for f in range(w.shape[-1]):
                group = np.split(x_last[:, *cell], geometry.groups, 1)[f // geometry.out_channels]
                y_last[:, *output, f] += group @ w[*tap, :, f]
    return y


@given(geometries, st.sampled_from([1, 20, 2**17]))
def test_primitives_match_a_plain_loop_at_any_block_size(geometry, block_cells):
    shapes = geometry.input_shape, geometry.filter_shape, geometry.output_shape
    x, w, dy = (np.random.default_rng(0).integers(-9, 10, shape).astype(float) for shape in shapes)

    def compute(primitive, like, *operands):
        return reference.convolve(Convolution(primitive, geometry, x.dtype, like.shape), *operands)

    with mock.patch.object(reference, "_BLOCK_CELLS", block_cells):
        y = compute(Primitive.FORWARD, dy, x, w)
        dx = compute(Primitive.INPUT_GRADIENT, x, dy, w)
        dw = compute(Primitive.FILTER_GRADIENT, w, x, dy)
    np.testing.assert_array_equal(y, plain_loop(geometry, x, w))
    assert np.vdot(y, dy) == np.vdot(x, dx) == np.vdot(w, dw)


def test_an_op_evaluates_itself():
    x, w, dy = ramp(1, 2, 3, 1), ramp(2, 2, 1, 1), ramp(1, 1, 2, 1)
    (dx,) = tc.conv2DBackpropInput(x.shape, w, dy).op.evaluate(np.array(x.shape), w, dy)
    assert dx.ravel().tolist() == [1, 4, 4, 3, 10, 8]
    assert tc.shape(x).op.evaluate(x)[0].tolist() == [1, 2, 3, 1]


def test_long_float64_sums_do_not_drift(session):
    y = tc.conv1D(np.full((1, 96_000, 1), 0.1), np.ones((96_000, 1, 1)))
    assert session.run(y).item() == pytest.approx(9600, rel=1e-13, abs=0)


def test_non_finite_values_stay_local_and_raise_no_warning(session):
    x = np.array([np.inf, -np.inf, 1, 1, 6e4, 6e4], "float16").reshape(1, -1, 1)
    y = session.run(tc.conv1D(x, np.ones((2, 1, 1), "float16")))
    np.testing.assert_array_equal(y.ravel(), [np.nan, -np.inf, 2, 6e4, np.inf])


def test_huge_padding_is_not_materialised(session):
    y = tc.conv1D(ramp(1, 8, 1), ramp(1, 1, 1), padding=2**31 - 1, strides=2**31 - 1)
    assert session.run(y).ravel().tolist() == [0, 1, 0]


def test_scratch_does_not_grow_with_the_input(session):
    x = tc.placeholder("float32", [1, None, 1])
    signal = np.ones((1, 2**22, 1), "float32")
    tracemalloc.start()
    try:
        session.run(tc.conv1D(x, ramp(3, 1, 1)), {x: signal})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * signal.nbytes
