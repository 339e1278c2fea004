import numpy as np
import pytest

import tfconv as tc
from tests.ops.support import check_values, normal, placeholders

MODES = ["reflect", "symmetric", "edge", "wrap"]


@pytest.mark.parametrize("boundary", MODES)
@pytest.mark.parametrize(
    ("padding", "pads"),
    [("SAME", [(1, 1), (4, 4)]), ("CAUSAL", [(2, 0), (8, 0)]), ([(0, 0), (9, 1)],) * 2],
)
def test_all_three_primitives_match_a_padded_input(session, boundary, padding, pads):
    x, w, steps = normal(2, 5, 3, 4), normal(3, 5, 2, 6), {"strides": (2, 1), "dilations": (1, 2)}
    options = {"padding": padding, "boundary": boundary, **steps}
    y = session.run(tc.conv2D(np.pad(x, [(0, 0), *pads, (0, 0)], boundary), w, **steps))
    check_values(session, lambda a, k: tc.conv2D(a, k, **options), [x, w], y)
    dy = normal(*y.shape)
    for known in (True, False):
        a, k, g = inputs = placeholders([x, w, dy], known)
        adjoints = [
            tc.conv2DBackpropInput(tc.shape(a), k, g, **options),
            tc.conv_transpose(g, k, output_shape=tc.shape(a), **options),
            tc.conv2DBackpropFilter(a, tc.shape(k), g, **options),
        ]
        results = session.compile(adjoints, inputs)(x, w, dy)
        for adjoint, result, operand in zip(adjoints, results, [x, x, w], strict=True):
            assert adjoint.op.boundary == boundary
            assert np.vdot(result, operand) == pytest.approx(np.vdot(y, dy), rel=1e-11)


def test_a_transposed_convolution_keeps_its_default_size(session):
    dy, w = normal(1, 2, 4), normal(3, 1, 2)
    options = {"padding": "SAME", "strides": 2, "boundary": "wrap", "data_format": "NCW"}
    expected = session.run(tc.conv1DBackpropInput([8], w, dy, **options))
    check_values(session, lambda g: tc.conv_transpose(g, w, **options), [dy], expected)


@pytest.mark.parametrize("boundary", MODES)
def test_an_empty_axis_needs_no_boundary(session, boundary):
    def convolve(x):
        return tc.conv1D(x, np.ones((3, 2, 1)), padding="SAME", boundary=boundary)

    check_values(session, convolve, [np.ones((1, 0, 2))], np.ones((1, 0, 1)))
