"""The generated kernels for the ops around convolutions, against the NumPy engine."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfconv as tc
from tests import harness
from tests.cpu.forcing import ALGORITHMS, forced_session, machines, suitable
from tfconv.graph.tensor import apply
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.expression import FUSIBLE

SHAPES = st.lists(st.sampled_from([1, 2, 3, 7, 8, 9, 33, 70]), min_size=1, max_size=4).filter(
    lambda shape: math.prod(shape) < 200_000
)
FLOATS = st.sampled_from(["float32", "float64", "float16"])


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def check(build, *arrays, ulps=0, session=None, generated=True):
    """`build` gives the same on both engines, without NumPy's help on the CPU."""
    inputs = [tc.placeholder(array.dtype, array.shape) for array in arrays]
    fetch, feeds = build(*inputs), dict(zip(inputs, arrays, strict=True))
    session = session or tc.Session(threads=3)
    actual, expected = session.run(fetch, feeds), tc.Session("numpy").run(fetch, feeds)
    if generated:
        assert "numpy" not in session.explain(fetch, feeds).split("\n", 1)[1]
    if ulps:
        info = np.finfo(expected.dtype)
        np.testing.assert_allclose(
            actual, expected, ulps * info.eps, ulps * info.smallest_subnormal, strict=True
        )
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function", sorted(set(FUSIBLE) - {"cast", "where"} - {f for f in FUSIBLE if "logical" in f})
)
def test_functions_over_the_whole_range(function, dtype):
    random = np.random.default_rng(0)
    spread = [random.uniform(-end, end, 3000) for end in (1, 6, 30, 760)]
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan] * 9
    with np.errstate(over="ignore"):
        x = np.concatenate([*spread, 10 ** random.uniform(-320, 308, 3001), special]).astype(dtype)
    operands = [x, np.roll(x, 1)][: FUSIBLE[function]]
    is_exact = function not in ("exp", "log", "log1p", "sigmoid", "tanh", "erf", "erfc")
    ulps = 0 if is_exact else {"erf": 20, "erfc": 600 if dtype == "float64" else 8}.get(function, 6)
    check(lambda *xs: apply(Elementwise(function), xs).output(), *operands, ulps=ulps)


@pytest.mark.parametrize(
    "machine", [name for name in ("host", "sse2", "avx512-shaped") if name in machines()]
)
def test_mixed_dtypes_in_one_loop(machine):
    def build(half, double, mask):
        wide = tc.cast(half * half + half, "float64")
        chosen = tc.where(
            (wide < double) & ~mask | tc.cast(half, "bool") & mask, wide, tc.floor(double)
        )
        return tc.cast(chosen, "float32") + tc.cast(mask, "float32")

    arrays = normal((5, 37), "float16"), normal((37,), "float64"), normal((5, 1)) > 0
    check(build, *arrays, session=forced_session("direct", machine))


@given(SHAPES, FLOATS, st.data())
def test_broadcasting(shape, dtype, data):
    other = [data.draw(st.sampled_from([1, extent])) for extent in shape][
        data.draw(st.integers(0, 1)) :
    ]
    check(lambda a, b: tc.relu(a * b - b), normal(shape, dtype), normal(other, dtype, 1))
    check(lambda a: tc.broadcast_to(a, shape), normal(other, dtype), generated=False)


@given(SHAPES, FLOATS, st.sampled_from([tc.reduce_sum, tc.reduce_max, tc.reduce_min]), st.data())
def test_reductions(shape, dtype, reduce, data):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    x = np.rint(normal(shape, dtype))
    check(lambda a: reduce(a, axes), x)
    x.flat[x.size // 2] = np.nan
    check(lambda a: reduce(a, axes), x)


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((400_001, 3), 0), ((50, 2100), 0)])
def test_long_sums_do_not_drift(shape, axis):
    check(lambda a: tc.reduce_sum(a, axis), np.full(shape, 0.1, "float32"), ulps=1)


@given(SHAPES, st.sampled_from(["bool", "float16", "float32", "int64"]), st.data())
def test_rearranging(shape, dtype, data):
    x, rank = (normal(shape) * 3).astype("int8").astype(dtype), len(shape)
    order, axis = data.draw(st.permutations(range(rank))), data.draw(st.integers(0, rank - 1))
    cuts = tuple(data.draw(st.slices(extent)) for extent in shape)
    pads = [data.draw(st.tuples(*[st.integers(0, 40 if rank < 3 else 3)] * 2)) for _ in shape]
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], (2, 5))
    check(lambda a: tc.transpose(a, order), x)
    check(lambda a: a[cuts], x, generated=False)
    check(lambda a: tc.concat([a, a, a], axis), x)
    check(lambda a: tc.pad(a, pads, constant_values=x.dtype.type(1)), x)
    check(lambda a, i: tc.gather(a, i, axis=axis), x, indices)


@given(SHAPES, st.data())
def test_the_gradient_of_a_gather(shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    indices = np.random.default_rng(0).integers(0, shape[axis], 11)

    def build(x):
        y = tc.gather(x, indices, axis=axis)
        return tc.gradients(y, x, y)

    check(build, np.rint(normal(shape)))


def test_a_bad_index_is_refused():
    x, index = tc.constant(normal((4, 9))), tc.placeholder("int32", [None])
    with pytest.raises(tc.Error, match="out of range"):
        tc.Session().run(tc.gather(x, index), {index: [0, 4]})


@given(st.integers(1, 3), st.sampled_from([1, 3, 8, 45, 64]), st.booleans(), st.data())
def test_max_pooling_and_its_gradient(rank, channels, channels_first, data):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    keywords = {
        "strides": per_axis(1, 3),
        "dilations": per_axis(1, 2),
        "padding": data.draw(st.sampled_from(["SAME", "VALID", 3])),
        "data_format": tc.DataFormat.CHANNEL_FIRST
        if channels_first
        else tc.DataFormat.CHANNEL_LAST,
    }
    window, x = per_axis(1, 3), np.rint(normal((3, *per_axis(5, 12), channels)))  # with many ties
    x.flat[::97] = np.nan
    x = np.moveaxis(x, -1, 1).copy() if channels_first else x
    check(lambda a: tc.max_pool(a, window, **keywords), x)
    check(lambda a: tc.gradients(tc.max_pool(a, window, **keywords), a), x)


def test_dropout_draws_the_same_numbers():
    check(lambda x: tc.dropout(x, 0.3, seed=2**63 + 5, training=True), normal((7, 3001)))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("primitive", ["forward", "input_gradient"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"channels_first": True}, {"strides": (2, 2), "taps": (2, 2)}, {"strides": (4, 2)}],
    ids=str,
)
def test_an_epilogue_gives_the_bits_of_the_separate_ops(algorithm, primitive, fields):
    layer, session = suitable(algorithm, **fields), forced_session(algorithm, "cramped", threads=3)
    y = harness.build(layer, primitive, layer.normal_operands())
    plain = session.run(y)
    channels = layer.channels_last(plain).shape[-1]
    bias = normal((channels, 1, 1) if layer.channels_first else channels)
    residual = normal(plain.shape, seed=1)
    fused = session.run(tc.minimum(tc.relu(y + bias + residual), 6))
    np.testing.assert_array_equal(fused, np.clip(plain + bias + residual, 0, 6))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "other", "axes"),
    [
        ((700, 5, 19), (19,), (0, 1)),
        ((3, 9001), (3, 1), (1,)),
        ((2, 37, 2100), (37, 1), (1,)),
        ((300_000,), (), (0,)),
        ((4, 5, 6), (5, 1), (0, 1)),  # only partly broadcast along the sum, so it is not fused
    ],
)
def test_a_sum_of_an_expression(shape, other, axes, dtype):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, size).astype(dtype) for size in (shape, other))
    x, y = tc.placeholder(dtype, shape), tc.placeholder(dtype, other)
    total, feeds = tc.reduce_sum((x - y) * tc.sign(x), axes), {x: a, y: b}
    assert ("sum of" in tc.Session().explain(total, feeds)) == (shape != (4, 5, 6))
    with np.errstate(over="ignore"):
        expected = ((a - b) * np.sign(a)).sum(axes, "float64").astype(dtype)
    np.testing.assert_array_equal(tc.Session().run(total, feeds), expected)
