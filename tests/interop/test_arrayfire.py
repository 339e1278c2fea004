import numpy as np
import pytest

import tfconv as tc
from tests.training.support import normal
from tfconv.interop.arrayfire import GradientType, convolve2GradientNN, convolve2NN

X, W = normal(9, 8, 3, 2, dtype="float64"), normal(3, 2, 3, 4, seed=1, dtype="float64")
OPTIONS = (2, 1), (1, 2), (1, 3)


def test_it_flips_the_filter_and_keeps_the_axes_apart(session):
    padded = np.pad(X, [(1, 1), (2, 2), (0, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 4), (0, 1))[::2, ..., ::3]
    expected = np.einsum("abcnij,ijcf->abfn", windows, W[::-1, ::-1])
    np.testing.assert_allclose(session.run(convolve2NN(X, W, *OPTIONS)), expected, atol=1e-11)


def test_each_gradient_is_the_adjoint(session):
    y = session.run(convolve2NN(X, W, *OPTIONS))
    dy = normal(*y.shape, seed=2, dtype="float64")
    default, dw, dx, db = session.run(
        [convolve2GradientNN(dy, X, W, y, *OPTIONS, kind) for kind in GradientType]
    )
    assert [np.vdot(dx, X), np.vdot(dw, W)] == pytest.approx([np.vdot(dy, y)] * 2)
    np.testing.assert_array_equal(default, dx)
    np.testing.assert_allclose(db, dy.sum((0, 1, 3), keepdims=True))


def test_trailing_axes_may_be_left_out(session):
    ones, ninths = np.ones((5, 5)), np.full((3, 3), 1 / 9)
    y = convolve2NN(ones, ninths)
    dw = convolve2GradientNN(ninths, ones, ninths, y, grad_type=GradientType.FILTER)
    np.testing.assert_allclose(session.run([y, dw]), np.ones((2, 3, 3, 1, 1)))


def test_one_tensor_as_signal_and_filter_has_two_gradients(session):
    both, dy = tc.constant(X[..., :1]), np.ones((1, 1))
    np.testing.assert_allclose(
        session.run(convolve2GradientNN(dy, both, both, dy)), X[::-1, ::-1, :, :1]
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: convolve2NN(X, W[:, :, :1, :3]), "signal"),
        (lambda: convolve2NN(X, W, [2]), "stride"),
        (lambda: convolve2GradientNN(X, X, W, X), "incoming_gradient"),
        (lambda: convolve2GradientNN(X, X, W, X, grad_type=4), "grad_type"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(tc.Error, match=message):
        build()
