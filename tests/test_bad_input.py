"""Bad input gets a clear error and leaves the session usable."""

import re

import numpy as np
import pytest

import tfconv as tc
from tests.harness import build
from tests.oracle import FILTER_GRADIENT, INPUT_GRADIENT, Layer

LAYER = Layer((9, 7), (3, 3), 5, 6, batch=2)


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.fixture
def rejects(checker):
    """Asserts that a call raises a tfconv error of a built-in kind, and returns the message."""

    def rejects(kind, call):
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, tc.Error)
        checker.check(LAYER)
        return str(caught.value)

    return rejects


@pytest.mark.parametrize(
    "image",
    [ones(2, 9, 7, 4), ones(9, 7, 5), ones(2, 1, 7, 5)],
    ids=["channels", "rank", "narrower-than-the-filter"],
)
def test_a_feed_of_the_wrong_shape_is_refused(session, rejects, image):
    x = tc.placeholder("float32", [None] * 4)
    y = tc.conv2D(x, ones(3, 3, 5, 6))
    convolve = session.compile(y, [x])
    good = ones(2, 9, 7, 5)
    convolve(good)
    rejects(ValueError, lambda: session.run(y, {x: image}))
    rejects(ValueError, lambda: convolve(image))
    np.testing.assert_array_equal(convolve(good), np.full((2, 7, 5, 6), 45))


def test_a_missing_feed_is_named(session, rejects):
    y = tc.conv1D(tc.placeholder("float32", [1, 8, 1], name="signal"), ones(3, 1, 1))
    assert "signal" in rejects(tc.Error, lambda: session.run(y))


@pytest.mark.parametrize("primitive", [INPUT_GRADIENT, FILTER_GRADIENT])
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("known_early", [True, False])
def test_a_wrong_out_backprop_shows_both_shapes(session, rejects, primitive, axis, known_early):
    operands = LAYER.normal_operands()
    wrong = np.delete(operands.dy, 0, axis)
    dy = tc.placeholder("float32", wrong.shape if known_early else [None] * 4)

    def build_and_run():
        gradient = build(LAYER, primitive, operands._replace(dy=dy))
        assert not known_early, "the mismatch should be found while building"
        session.run(gradient, {dy: wrong})

    message = rejects(ValueError, build_and_run)
    for shape in (wrong.shape, LAYER.output_shape):
        assert re.search(r",\s*".join(map(str, shape)), message)


@pytest.mark.parametrize("filter_shape", [(1, 0, 1, 1), (1, 1, 0, 1), (6, 1, 1, 1)])
def test_an_empty_or_too_wide_filter_is_refused(session, rejects, filter_shape):
    rejects(ValueError, lambda: session.run(tc.conv2D(ones(1, 4, 4, 1), ones(*filter_shape))))


@pytest.mark.parametrize("pad", [2**40, 2**62, 2**70])
def test_huge_padding_is_refused(session, rejects, pad):
    signal, weights = ones(1, 8, 1), ones(3, 1, 1)
    kinds = (MemoryError, ValueError)
    rejects(kinds, lambda: session.run(tc.conv1D(signal, weights, padding=[(pad, pad)])))


def test_a_result_that_cannot_fit_in_memory_is_refused(session, rejects):
    extent = 2**24
    sizes, cell = [1, extent, extent, 1], ones(1, 1, 1, 1)
    rejects(
        MemoryError, lambda: session.run(tc.conv2DBackpropInput(sizes, cell, cell, strides=extent))
    )


def test_a_float_filter_beside_an_integer_tensor_suggests_a_cast(rejects):
    counts = tc.placeholder("uint16", [1, 8, 1])
    assert "cast" in rejects(TypeError, lambda: tc.conv1D(counts, ones(3, 1, 1) / 3))


def test_a_feed_out_of_range_suggests_a_cast(session, rejects):
    x = tc.placeholder("float16", [1, 8, 1])
    y = tc.conv1D(x, np.ones((3, 1, 1), "float16"))
    counts = np.full((1, 8, 1), 65_535, "uint16")
    assert "cast" in rejects((TypeError, ValueError), lambda: session.run(y, {x: counts}))
