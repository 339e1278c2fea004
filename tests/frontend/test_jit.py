import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import ramp

X, W = ramp(1, 9, 1), ramp(3, 1, 1)


def test_new_sizes_are_not_traced_again(session):
    traced = []

    @tc.jit(session=session)
    def smooth(signal, kernel):
        traced.append(signal.dtype)
        return tc.conv1D(signal, kernel)

    assert [smooth(X[:, :n], W).shape[1] for n in (5, 7, 9)] == [3, 5, 7]
    assert smooth(X.astype("float64"), W).dtype == "float64"
    assert traced == ["float32", "float64"]


def test_a_function_that_reads_shapes_sees_the_real_ones(session):
    def centred(signal, kernel):
        try:
            pad = kernel.shape[0] // 2
        except Exception:
            pad = 0
        return tc.conv1D(signal, kernel, padding=pad)

    function = tc.jit(centred, session=session)
    assert [function(X, ramp(taps, 1, 1)).shape for taps in (3, 5, 3)] == [X.shape] * 3


def test_settings_and_keywords_reach_the_function(session):
    function = tc.jit(tc.conv1D, session=session)
    assert function(X, filter=W.tolist(), strides=2, padding="SAME").shape == (1, 5, 1)
    assert function(X, filter=W.tolist(), strides=(3,), padding="SAME").shape == (1, 3, 1)
    assert function(filter=W, input=X).shape == (1, 7, 1)


@pytest.mark.parametrize("first", ["uint8", "float16", ">f4", "float64"])
@pytest.mark.parametrize("second", ["float16", "float64"])
def test_arguments_follow_the_dtype_rules_of_arrays(session, first, second):
    def build(signal, kernel):
        return [tc.conv1D(signal, kernel), tc.conv1D(tc.conv1D(signal, W), kernel)]

    arrays = X.astype(first), W.astype(second)
    results = tc.jit(build, session=session)(*arrays)
    for result, expected in zip(results, tc.evaluate(build(*arrays), session=session), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_narrowing_is_checked_on_every_call(session):
    function = tc.jit(lambda kernel: tc.conv1D(tc.constant(X, "float16"), kernel), session=session)
    assert function(W).dtype == "float16"
    with pytest.raises(tc.RangeError, match=r"conv1D: filter.*tc\.cast"):
        function(W * 1e6)


def test_jitted_functions_compose(session):
    inner = tc.jit(lambda signal: tc.conv1D(signal, W), session=session)
    outer = tc.jit(lambda signal: inner(inner(signal)), session=session)
    np.testing.assert_array_equal(outer(X), inner(inner(X)))


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (lambda x: tc.leaky_relu(x, np.float64(0.5)), "float16", np.float16([-1, 0, 4])),
        (
            lambda x: tc.pad(x, [(0, 1)], constant_values=np.float64(0.5)),
            "float32",
            np.float32([-2, 0, 4, 0.5]),
        ),
        (
            lambda x: tc.pad(x, [(0, 1)], constant_values=np.int64(7)),
            "int8",
            np.int8([-2, 0, 4, 7]),
        ),
        (lambda x: tc.clip(x, 0, 2.5), "int64", np.float64([0, 0, 2.5])),
    ],
)
def test_an_argument_gives_what_its_array_would(session, function, dtype, expected):
    x = np.array([-2, 0, 4], dtype)
    for result in (tc.jit(function, session=session)(x), session.run(function(x))):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_complex_number_is_as_weak_as_a_real_one(session):
    result = tc.jit(tc.multiply, session=session)(np.complex64([2]), 1j)
    np.testing.assert_array_equal(result, np.complex64([2j]), strict=True)


@pytest.mark.parametrize(
    ("function", "sizes", "expected"),
    [
        (tc.reshape, [3, 3], X.reshape(3, 3)),
        (tc.broadcast_to, [2, 9, 1], np.broadcast_to(X, [2, 9, 1])),
        (tc.pad, [(0, 0), (1, 2), (0, 0)], np.pad(X, [(0, 0), (1, 2), (0, 0)])),
    ],
)
def test_an_op_that_needs_extents_gets_the_real_ones(session, function, sizes, expected):
    np.testing.assert_array_equal(tc.jit(function, session=session)(X, sizes), expected)


def test_peepholes_may_be_an_argument(session):
    def final_h(peepholes):
        return tc.lstm(X, ramp(1, 1, 4, 1), ramp(1, 1, 4, 1), peepholes=peepholes).h

    peepholes = ramp(1, 3, 1)
    result = tc.jit(final_h, session=session)(peepholes)
    np.testing.assert_allclose(result, session.run(final_h(peepholes)), rtol=1e-6)
