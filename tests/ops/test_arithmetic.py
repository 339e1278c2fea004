import math
import operator

import numpy as np
import pytest

import tfconv as tc
from tests.ops.support import check_values, normal

UNARY = ["negative", "abs", "sign", "floor", "ceil", "round", "sqrt", "exp", "log", "log1p"]
UNARY += ["tanh", "square", "logical_not"]
BINARY = ["add", "subtract", "multiply", "divide", "floor_divide", "mod", "maximum", "minimum"]
BINARY += ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "pow"]
BINARY += ["logical_and", "logical_or"]
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]
OPERATORS += ["and_", "or_", "matmul"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("dtype", ["float64", "int32"])
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_functions_agree_with_numpy(session, name, dtype):
    arrays = [np.array([[-3.5], [0], [2.5], [7]]), np.array([0, 1, 2.5])][: 1 + (name in BINARY)]
    arrays = [array.astype(dtype) for array in arrays]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*arrays)
    check_values(session, getattr(tc, name), arrays, expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_work_from_either_side(session, name):
    a, b = np.array([[1, 2], [3, 4]]), np.array([[3, 2], [1, 5]])
    function = getattr(operator, name)
    check_values(session, lambda x: function(x, b), [a], function(a, b))
    check_values(session, lambda x: function(a, x), [b], function(a, b))


def test_masks_combine(session):
    a = normal(9)
    expected = np.where(~(a > 0) & (a > -1) | (abs(a) > 1.5), -a, 2)
    check_values(
        session, lambda x: tc.where(~(x > 0) & (x > -1) | (abs(x) > 1.5), -x, 2), [a], expected
    )


def test_python_scalars_are_weak(session):
    half = np.ones(2, "float16")
    assert (tc.constant(half) * 2.5).dtype == tc.add(half, 1).dtype == "float16"
    assert tc.jit(lambda x: 1 - x / 2, session=session)(half).dtype == "float16"
    np.testing.assert_array_equal(tc.jit(lambda x: x * 0.5, session=session)(np.uint8([3])), [1.5])


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (tc.relu, lambda x: x.clip(0)),
        (tc.relu6, lambda x: x.clip(0, 6)),
        (tc.leaky_relu, lambda x: np.maximum(x, 0.2 * x)),
        (tc.sigmoid, sigmoid),
        (tc.silu, lambda x: x * sigmoid(x)),
        (tc.hard_sigmoid, lambda x: (x / 6 + 0.5).clip(0, 1)),
        (tc.hard_swish, lambda x: x * (x / 6 + 0.5).clip(0, 1)),
        (tc.gelu, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))),
        (
            lambda x: tc.gelu(x, approximate=True),
            lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        ),
        (tc.softmax, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (lambda x: tc.log_softmax(x, 0), lambda x: x - np.log(np.exp(x).sum(0))),
        (lambda x: tc.clip(x, -1, 2), lambda x: x.clip(-1, 2)),
        (lambda x: tc.clip(x, max=2), lambda x: x.clip(None, 2)),
        (lambda x: tc.rsqrt(x * x), lambda x: 1 / abs(x)),
    ],
)
def test_activations(session, function, formula):
    x = 4 * normal(5, 7)
    check_values(session, function, [x], formula(x))


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_the_error_functions_are_accurate_to_float64(name):
    x = np.concatenate([np.linspace(-7, 26, 5001), [1e-300, -1e-9, 40, np.inf, -np.inf, np.nan]])
    result = tc.Session(engine="numpy").run(getattr(tc, name)(x))
    np.testing.assert_allclose(result, np.vectorize(getattr(math, name))(x), rtol=2e-15)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("function", [tc.sigmoid, tc.tanh, tc.silu, tc.gelu, tc.log_softmax])
def test_large_inputs_saturate(session, function, dtype):
    x = tc.constant([-1e4, -50, 50, 1e4], dtype)
    y = function(x)
    assert np.isfinite(session.run([y, tc.gradients(y, x)])).all()
    np.testing.assert_allclose(session.run(tc.sigmoid(x)), [0, 0, 1, 1], atol=1e-20)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_log_softmax_keeps_a_winners_tiny_logarithm(session, dtype):
    x = tc.constant([[0, -50, -np.inf], [7, 7, -43]], dtype)
    y, tiny, half = tc.log_softmax(x), math.exp(-50), math.log(0.5)
    values, slopes = session.run([y, tc.gradients(y[:, 1], x)])
    np.testing.assert_allclose(values, [[-tiny, -50, -np.inf], [half, half, half - 50]], rtol=1e-6)
    np.testing.assert_allclose(slopes, [[-1, 1, 0], [-0.5, 0.5, -tiny / 2]], rtol=1e-6)


def test_nan_passes_through_comparing_functions(session):
    x = np.array([np.nan, 1])
    results = session.run([tc.relu(x), tc.relu6(x), tc.maximum(0, x), tc.minimum(x, 2)])
    np.testing.assert_array_equal(results, [x] * 4)


@pytest.mark.parametrize("dtype", ["float64", "int8", "bool"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((2, 0), False)])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reductions(session, name, axis, keepdims, dtype):
    x = (30 * normal(2, 3, 4)).astype(dtype)
    reduce, expected = getattr(tc, f"reduce_{name}"), getattr(np, name)(x, axis, keepdims=keepdims)
    check_values(session, lambda t: reduce(t, axis, keepdims), [x], expected)


def test_reductions_of_nothing(session):
    reductions = [tc.reduce_sum, tc.reduce_mean, tc.reduce_max, tc.reduce_min]
    results = session.run([reduce(np.zeros((0, 3))) for reduce in reductions])
    np.testing.assert_array_equal(results, [0, np.nan, -np.inf, np.inf])


def test_half_precision_sums_are_wide(session):
    ones = np.ones((4100, 2), "float16")
    results = session.run([tc.reduce_sum(ones, 0), tc.matmul(ones, ones, True)[0]])
    np.testing.assert_array_equal(results, np.full((2, 2), 4100))
    assert session.run(tc.reduce_mean(ones * 1000)) == 1000


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3,)), ((2, 1, 4, 3), (5, 3, 2))]
)
def test_matmul_broadcasts(session, a, b):
    check_values(session, tc.matmul, [normal(*a), normal(*b)], normal(*a) @ normal(*b))


def test_matmul_transposes(session):
    a, b = normal(3, 2), normal(5, 4, 3)
    check_values(session, lambda x, y: tc.matmul(x, y, True, True), [a, b], a.T @ b.mT)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x + np.ones(2), tc.ShapeError, r"add: shapes \[2, 3\] and \[2\]"),
        (lambda x: x * tc.cast(x, "float64"), tc.DTypeError, "multiply: x is float32 but y"),
        (lambda x: tc.cast(x, "int32") * 0.5, tc.DTypeError, "tc.cast"),
        (lambda x: tc.cast(x, "uint8") + 300, tc.RangeError, "300"),
        (lambda x: -(x > 0), tc.DTypeError, "negative is not defined for bool"),
        (lambda x: x & x, tc.DTypeError, "not defined for float32"),
        (lambda x: tc.pow(2, -1), tc.ArgumentError, "power -1"),
        (lambda x: x @ x, tc.ShapeError, "3 columns but b .* 2 rows"),
        (lambda x: x @ 2, tc.ShapeError, "scalar"),
        (lambda x: tc.reduce_sum(x, 2), tc.ShapeError, "axis 2 is out of range"),
        (lambda x: tc.reduce_max(x, [1, -1]), tc.ShapeError, "twice"),
        (lambda x: tc.softmax(x > 0), tc.DTypeError, "floating-point"),
    ],
)
def test_mistakes_are_explained(build, error, message):
    with pytest.raises(error, match=message):
        build(tc.placeholder("float32", [2, 3]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: tc.matmul(x, x, "name"), "matmul: transpose_a"),
        (lambda x: tc.matmul(x, x, False, "name"), "matmul: transpose_b"),
        (lambda x: tc.reduce_max(x, 0, "name"), "reduce_max: keepdims"),
        (lambda x: tc.reduce_mean(x, 0, "name"), "reduce_mean: keepdims"),
        (lambda x: tc.moments(x, 0, "name"), "moments: keepdims"),
        (lambda x: tc.gelu(x, "none"), "gelu: approximate"),
        (lambda x: tc.variable(x, None, "float32"), "variable: trainable"),
    ],
)
def test_a_string_does_not_pass_for_a_flag(build, message):
    with pytest.raises(tc.ArgumentTypeError, match=message):
        build(np.eye(2))
