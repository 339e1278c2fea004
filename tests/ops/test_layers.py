import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tfconv as tc
from tests.ops.support import check_values, normal
from tfconv.ops.random import splitmix64

X = normal(2, 5, 7, 6)
OFFSET, SCALE = normal(6, seed=1), normal(6, seed=2)


@pytest.fixture(params=["CHANNEL_LAST", "CHANNEL_FIRST"])
def check_layer(request, session):
    """Checks a function of channels-last data in each layout."""

    def check(function, x, expected, *arguments, **options):
        if request.param == "CHANNEL_FIRST":
            x, expected = np.moveaxis(x, -1, 1), np.moveaxis(expected, -1, 1)
        options["data_format"] = request.param
        check_values(session, lambda t: function(t, *arguments, **options), [x], expected)

    return check


def pooled(reduce, x, window, strides, dilations, pads, fill):
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    reach = [(taps - 1) * step + 1 for taps, step in zip(window, dilations, strict=True)]
    views = sliding_window_view(padded, reach, tuple(range(1, x.ndim - 1)))
    steps = (1, *strides, 1, *dilations)
    cells = views[tuple(slice(None, None, step) for step in steps)]
    return reduce(cells, axis=tuple(range(x.ndim, cells.ndim)))


@pytest.mark.parametrize(
    ("shape", "window", "strides", "dilations", "padding", "pads"),
    [
        ((2, 9, 3), (3,), (2,), (2,), "CAUSAL", [(4, 0)]),
        ((2, 6, 7, 3), (3, 2), (2, 1), (1, 3), "SAME", [(0, 1), (1, 2)]),
        ((2, 5, 4, 3), (2, 3), (1, 2), (1, 1), "FULL", [(1, 1), (2, 2)]),
        ((2, 5, 4, 3), (2, 2), (2, 2), (1, 1), [(1, 0), 1], [(1, 0), (1, 1)]),
        ((1, 4, 5, 6, 2), (2, 3, 1), (2, 1, 3), (1, 1, 1), "VALID", [(0, 0)] * 3),
    ],
)
def test_pooling(check_layer, shape, window, strides, dilations, padding, pads):
    x = normal(*shape)
    for function, reduce, fill, options in [
        (tc.max_pool, np.max, -np.inf, {}),
        (tc.avg_pool, np.nanmean, np.nan, {}),
        (tc.avg_pool, np.mean, 0, {"count_include_pad": True}),
    ]:
        expected = pooled(reduce, x, window, strides, dilations, pads, fill)
        check_layer(function, x, expected, window, strides, padding, dilations=dilations, **options)


def test_the_first_maximum_wins_and_padding_never_does(session):
    x = tc.constant(np.reshape([-np.inf, 1, 1, 5, np.nan, np.nan, 7], (1, 7, 1)))
    y = tc.max_pool(x, 2, padding=[(3, 0)])
    values, gradient = session.run([y, tc.gradients(y, x)])
    np.testing.assert_array_equal(values.ravel(), [-np.inf, -np.inf, 1, np.nan, np.nan])
    np.testing.assert_array_equal(gradient.ravel(), [1, 1, 0, 0, 1, 1, 0])


def test_max_pool_takes_integers_and_empty_batches(session):
    x = np.int8([[[-5], [-7], [-9]]])
    check_values(session, lambda t: tc.max_pool(t, 2, padding="SAME"), [x], x[:, ::2])
    check_values(session, lambda t: tc.max_pool(t, 2), [X[:0]], np.zeros((0, 2, 3, 6)))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)


def test_normalisations(check_layer):
    mean, variance = normal(6), normal(6) ** 2
    frozen = (X - mean) / np.sqrt(variance + 0.5) * SCALE + OFFSET
    grouped = standardised(X.reshape(2, 35, 2, 3), (1, 3)).reshape(X.shape)
    check_layer(tc.bias_add, X, X + OFFSET, OFFSET)
    check_layer(tc.batch_norm, X, frozen, mean, variance, OFFSET, SCALE, 0.5)
    check_layer(tc.batch_norm, X, standardised(X, (0, 1, 2)) * SCALE, scale=SCALE, training=True)
    check_layer(tc.instance_norm, X, standardised(X, (1, 2)) + OFFSET, OFFSET)
    check_layer(tc.group_norm, X, grouped * SCALE + OFFSET, 2, OFFSET, SCALE)


def test_layer_norm_and_moments(session):
    scale = normal(5, 6)
    expected = standardised(X, (1, 3)) * scale[:, None]
    check_values(session, lambda x: tc.layer_norm(x, scale=scale, axis=(1, 3)), [X], expected)
    expected = [X.mean((0, 2)), X.var((0, 2))]
    check_values(session, lambda x: tc.stack(tc.moments(x, [0, 2])), [X], expected)


def test_half_precision_statistics_do_not_overflow(session):
    x = (1000 * normal(2, 300)).astype("float16")
    expected = standardised(x.astype("float64"), 1).astype("float16")
    check_values(session, tc.layer_norm, [x], expected, tolerance=1e-3)


POSITIONS = {
    "half_pixel": lambda i, n, m: (i + 0.5) * n / m - 0.5,
    "pytorch_half_pixel": lambda i, n, m: ((i + 0.5) * n / m - 0.5) * (m > 1),
    "align_corners": lambda i, n, m: np.linspace(0, n - 1, m),
    "asymmetric": lambda i, n, m: i * n / m,
    "tf_half_pixel_for_nn": lambda i, n, m: (i + 0.5) * n / m,
}


@pytest.mark.parametrize("size", [(8, 3), (1, 7)])
@pytest.mark.parametrize("coordinates", POSITIONS)
def test_linear_resize(check_layer, coordinates, size):
    rows, columns = (
        [np.interp(POSITIONS[coordinates](np.arange(m), n, m), range(n), e) for e in np.eye(n)]
        for n, m in zip((5, 7), size, strict=True)
    )
    expected = np.einsum("nhwc,hi,wj->nijc", X, rows, columns)
    check_layer(tc.resize, X, expected, size, coordinates=coordinates)


@pytest.mark.parametrize(
    ("options", "cells"),
    [
        ({"size": 2}, [1, 3]),
        ({"size": 2, "rounding": "round_prefer_floor"}, [0, 2]),
        ({"size": 6, "coordinates": "asymmetric", "rounding": "floor"}, [0, 0, 1, 2, 2, 3]),
        ({"size": 6, "coordinates": "asymmetric", "rounding": "ceil"}, [0, 1, 2, 2, 3, 3]),
        ({"scale": 0.7}, [0, 2]),
        ({"scale": 2}, [0, 0, 1, 1, 2, 2, 3, 3]),
    ],
)
def test_nearest_resize(check_layer, options, cells):
    x = np.arange(8, dtype="uint8").reshape(1, 4, 2)
    check_layer(tc.resize, x, x[:, cells], method="nearest", **options)


def test_resize_takes_another_tensors_size(session):
    expected = session.run(tc.resize(X[:, :2, :3], (5, 7)))
    check_values(session, lambda x: tc.resize(x[:, :2, :3], tc.shape(x)[1:3]), [X], expected)


def test_the_generator_is_splitmix64():
    outputs = splitmix64(0, np.arange(2, dtype=np.uint64))
    assert outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_dropout_depends_on_seed_and_step_only(session):
    x = tc.constant(np.ones((100, 100), "float32"))
    y = tc.dropout(x, 0.25, seed=1)
    first, gradient, other = session.run([y, tc.gradients(y, x), tc.dropout(x, 0.25, seed=2)])
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(gradient, first)
    np.testing.assert_array_equal(tc.Session(engine="numpy").run(y), first)
    for independent in (other, session.run(y)):
        assert np.mean(first + independent == 0) == pytest.approx(0.25**2, abs=0.01)
    assert tc.dropout(x, 0.25, training=False) is x


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_compositions_take_a_name(dtype):
    x = tc.placeholder(dtype, [None, 4, 4, 2])
    for function in (tc.gelu, tc.softmax, tc.layer_norm, tc.reduce_mean):
        assert function(x, name="y").name == "y"
    for function in (tc.avg_pool, tc.resize, tc.group_norm):
        assert function(x, 2, name="y").name == "y"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: tc.max_pool(X[0, 0], 2), tc.ShapeError, "spatial axes"),
        (lambda: tc.avg_pool(X, 9, 1), tc.ShapeError, r"avg_pool: ksize \[9, 9\] spans 9"),
        (lambda: tc.max_pool(X, 0), tc.ArgumentError, "max_pool: ksize"),
        (lambda: tc.bias_add(X, OFFSET, "NCHW"), tc.ShapeError, r"must be \[5\]"),
        (lambda: tc.batch_norm(X), tc.ArgumentError, "training=True"),
        (lambda: tc.group_norm(X, 4), tc.ShapeError, "groups is 4"),
        (lambda: tc.resize(X), tc.ArgumentError, "one of size and scale"),
        (lambda: tc.resize(X, 2, "cubic"), tc.ArgumentError, "not one of nearest"),
        (lambda: tc.resize(X, [2, 2, 2]), tc.ArgumentError, "3 entries"),
        (lambda: tc.resize(X, scale=0), tc.ArgumentError, "positive"),
        (lambda: tc.resize(X[:, :0], 2), tc.ShapeError, "0 cells"),
        (lambda: tc.dropout(X, 1), tc.ArgumentError, "less than 1"),
    ],
)
def test_mistakes_are_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(("channels", "length"), [(1, 6), (6, 1)])
@pytest.mark.parametrize(
    "function",
    [
        tc.bias_add,
        tc.layer_norm,
        tc.instance_norm,
        lambda x, vector: tc.batch_norm(x, vector, vector),
        lambda x, vector: tc.group_norm(x, 1, scale=vector),
        lambda x, vector: tc.gradients(x[0, 0, 0], x, vector),
    ],
)
def test_a_vector_of_unknown_length_does_not_broadcast(session, function, channels, length):
    with pytest.raises(tc.ShapeError, match=rf"has shape \[{length}\], but must be \[{channels}\]"):
        tc.jit(function, session=session)(X[..., :channels], SCALE[:length])
