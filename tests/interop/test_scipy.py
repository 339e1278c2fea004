import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal

import tfconv as tc
from tfconv.interop import scipy as ours

MODES = st.sampled_from(["full", "same", "valid"])
NDIMAGE_MODES = {"reflect": "mirror", "symmetric": "reflect", "edge": "nearest", "wrap": "wrap"}


@st.composite
def shapes(draw):
    """Two shapes, of which either may be the larger on every axis."""
    small = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    return draw(st.permutations([small, [n + draw(st.integers(0, 6)) for n in small]]))


def random(shape, dtype="float64", seed=0):
    parts = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0] * 9).astype(dtype)


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@settings(max_examples=4 * settings().max_examples)
@given(shapes(), MODES, st.lists(st.sampled_from(["float64", "complex128", "int16"]), min_size=2))
def test_it_matches_scipy(name, pair, mode, dtypes):
    x, w = map(random, pair, dtypes, (1, 2))
    expected = getattr(signal, name)(x, w, mode, "direct")
    np.testing.assert_allclose(getattr(ours, name)(x, w, mode), expected, 1e-10, 1e-10, strict=True)


@pytest.mark.parametrize("mode", ["full", "same"])
def test_neither_array_need_be_the_larger(mode):
    x, w = random((2, 7), "float32"), random((6, 4), "float32")
    expected = signal.convolve(x, w, mode)
    np.testing.assert_allclose(ours.convolve(x, w, mode), expected, 1e-4, 1e-3, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "uint64"])
def test_integers_are_exact_and_wrap(dtype):
    bits = np.random.default_rng(0).integers(2**64, size=40, dtype="uint64")
    x, w = np.split((bits % 2 if dtype == "bool" else bits).astype(dtype), [33])
    np.testing.assert_array_equal(ours.convolve(x, w), np.convolve(x, w), strict=True)


@pytest.mark.parametrize("boundary", NDIMAGE_MODES)
def test_boundaries_match_ndimage(boundary):
    x, w = random((7, 9)), random((3, 5))
    expected = ndimage.convolve(x, w, mode=NDIMAGE_MODES[boundary])
    np.testing.assert_allclose(ours.convolve(x, w, "same", boundary=boundary), expected, 1e-10)


def test_lists_scalars_and_the_direct_method():
    assert ours.convolve([1.0, 2], [1, -1], method="direct").tolist() == [1, 1, -2]
    assert ours.correlate(2, 3j) == -6j


def test_a_nan_spoils_only_its_windows():
    x = np.ones(5000)
    x[2500] = np.nan
    assert np.isnan(ours.convolve(x, np.ones(801), "same")).sum() == 801


def assert_is_the_matrix_of(operator, function):
    matrix = operator @ np.eye(operator.shape[1])
    operand = random(operator.operand_shape)
    expected = function(operand)
    assert expected.shape == operator.result_shape
    np.testing.assert_allclose(matrix @ operand.ravel(), expected.ravel(), 1e-10, 1e-10)
    np.testing.assert_allclose(operator.H @ (1j * np.eye(len(matrix))), 1j * matrix.T, 1e-10, 1e-10)


@given(shapes(), MODES, st.sampled_from(["constant", *NDIMAGE_MODES]))
def test_operators_on_plain_arrays(pair, mode, boundary):
    x, w = map(random, pair)
    options = {"mode": mode, "boundary": "constant" if mode == "valid" else boundary}
    in_input = ours.convolution_operator(filter=w, input_shape=x.shape, **options)
    assert_is_the_matrix_of(in_input, lambda x: ours.convolve(x, w, **options))
    in_filter = ours.convolution_operator(input=x, filter_shape=w.shape, **options)
    assert_is_the_matrix_of(in_filter, lambda w: ours.convolve(x, w, **options))


def test_an_operator_takes_the_builders_layout_and_keywords():
    w, options = random((3, 2, 4)), {"strides": 2, "padding": "SAME", "boundary": "edge"}
    operator = ours.convolution_operator(filter=w, input_shape=(2, 7, 2), **options)
    assert_is_the_matrix_of(operator, lambda x: tc.evaluate(tc.conv(x, w, **options)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.convolve([1.0], [[1.0]]), "differ in rank"),
        (lambda: ours.convolve([], [1.0]), "no empty array"),
        (lambda: ours.convolve([1.0], [1.0], "circular"), "mode 'circular'"),
        (lambda: ours.correlate([[1, 2]], [[1], [2]], "valid"), "at least as large"),
        (lambda: ours.convolve([1.0], [1.0], "valid", boundary="wrap"), "nothing to fill"),
        (lambda: ours.convolution_operator(filter=[1.0]), "input_shape"),
        (lambda: ours.convolution_operator(filter=[1.0], input_shape=4), "mode="),
        (lambda: tc.conv2D(np.ones((5, 5)), np.ones((3, 3))), "interop.scipy"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(tc.Error, match=message):
        call()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_hazard_in_the_shorter_first_array_stays_in_its_windows(value):
    x, w = [1, value, 1], np.ones(8)
    np.testing.assert_array_equal(ours.convolve(x, w), np.convolve(x, w))


@pytest.mark.parametrize("method", ["direct", "DIRECT"])
def test_the_direct_method_is_exact_in_any_case(method):
    x, w = (random([size], "int32").astype(float) for size in (20_000, 2_000))
    np.testing.assert_array_equal(ours.convolve(x, w, method=method), np.convolve(x, w))
