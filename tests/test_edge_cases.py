"""Kinds of fault that users have met in other convolution libraries."""

import attrs
import numpy as np
import pytest

import tfconv as tc
from tests.harness import LARGE_LAYERS, assert_accurate, compute, compute_all, tolerance
from tests.oracle import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, PRIMITIVES, Layer, Operands

TRICKY_LAYERS = {
    "every-axis-differs": Layer((28, 31), (3, 5), 3, 8, dilations=(2, 3)),
    "every-parameter-differs": Layer(
        (11, 14, 9),
        (2, 3, 4),
        in_channels=5,
        out_channels=6,
        groups=2,
        strides=(3, 2, 1),
        dilations=(1, 3, 2),
        padding=((0, 1), (2, 5), (4, 3)),
        channels_first=True,
    ),
    "dilated-depthwise": Layer((13, 12), (3, 2), 1, 2, groups=3, dilations=(2, 3), depthwise=True),
    "dilated-1d": Layer((40,), (3,), 4, 5, dilations=(4,), padding="CAUSAL"),
    "windows-wholly-in-padding": Layer((3, 4), (2, 2), 2, 3, padding=((7, 0), (1, 40))),
    "filter-wider-than-the-input": Layer((2, 3), (7, 8), 2, 3),
    "filter-one-cell-too-wide": Layer((4, 4), (5, 3), padding="VALID"),
    "empty-batch": Layer((28, 28), (3, 3), batch=0),
    "empty-axis": Layer((0,), (3,), 2, 4),
}


@pytest.mark.parametrize("name", TRICKY_LAYERS)
def test_tricky_layers_match_the_oracle(checker, name):
    checker.check(TRICKY_LAYERS[name])


def test_a_stride_above_the_filter_size_starts_at_the_first_cell(session):
    image = np.arange(1, 17, dtype="float32").reshape(1, 4, 4, 1)
    y = tc.conv2D(image, np.ones((1, 1, 1, 1), "float32"), strides=2, padding="SAME")
    assert session.run(y).ravel().tolist() == [1, 3, 9, 11]


@pytest.mark.parametrize("extent", [73, 74])
def test_both_sizes_of_an_ambiguous_transpose_work(checker, extent):
    layer = Layer((extent, extent), (3, 3), strides=(2, 2), padding="VALID")
    assert layer.positions == (36, 36)
    (dx,) = checker.check(layer, primitives=[INPUT_GRADIENT])
    assert dx[0, -1].any() == (extent == 73)


@pytest.mark.large
def test_the_last_of_65537_samples_is_right(checker):
    layer = Layer((8, 8), (3, 3), 2, 2, batch=65_537)
    x, w, dy = operands = layer.normal_operands()
    alone, last = attrs.evolve(layer, batch=1), Operands(x[-1:], w, dy[-1:])
    for primitive in (FORWARD, INPUT_GRADIENT):
        result = compute(checker.session, layer, primitive, operands)
        assert_accurate(result[-1:], alone, primitive, last, checker.algorithm)


@pytest.mark.parametrize("name", ["3x3", "3x3-channels-first", "depthwise-13x13"])
@pytest.mark.large
def test_leftover_tiles_at_every_extent(checker, name):
    for extent in range(1, 21):
        checker.check(attrs.evolve(LARGE_LAYERS[name], extents=(extent, 21 - extent)))


@pytest.mark.slow
@pytest.mark.parametrize("channels", range(1, 41))
@pytest.mark.large
def test_leftover_lanes_at_every_channel_count(checker, channels):
    checker.check(Layer((19, 18), (3, 3), channels, 41 - channels))
    checker.check(Layer((19, 18), (3, 3), groups=channels, depthwise=True))


@pytest.mark.parametrize("name", LARGE_LAYERS)
@pytest.mark.large
def test_stale_scratch_does_not_reach_a_result(session, name):
    layer = LARGE_LAYERS[name]
    # This leaves NaN in the scratch, and in the freed results that the next run is likely to get.
    compute_all(session, layer, layer.operands(lambda shape: np.full(shape, np.nan)))
    narrower = attrs.evolve(layer, extents=tuple(extent - 1 for extent in layer.extents))
    for later in (layer, narrower):
        for result in compute_all(session, later, later.normal_operands()):
            assert np.isfinite(result).all()


def test_one_nan_spoils_only_its_windows(checker):
    layer = Layer((1000,), (200,), padding="VALID", dtype="float64")
    operands = layer.normal_operands()
    operands.x[0, 100] = np.nan
    (y,) = checker.check(layer, operands, [FORWARD])
    assert np.flatnonzero(np.isnan(y)).tolist() == list(range(101))


@pytest.mark.large
def test_a_box_filter_over_a_sparse_image_keeps_its_zeros(checker):
    layer = Layer((200, 200), (41, 41))
    operands = layer.operands(np.ones)
    random = np.random.default_rng(0)
    operands.x[...] = random.exponential(size=layer.input_shape) ** 4
    operands.x[random.random(layer.input_shape) > 5e-4] = 0
    (y,) = checker.check(layer, operands, [FORWARD])
    assert y.min() == 0


def sums_of(terms, primitive, dtype, **channels):
    """A layer in which every cell of this primitive's result sums prod(terms) taps or positions."""
    rank = len(terms)
    extents, taps, padding = {
        FORWARD: (tuple(count + 5 for count in terms), terms, "VALID"),
        INPUT_GRADIENT: ((6,) * rank, terms, "FULL"),
        FILTER_GRADIENT: (tuple(count + 2 for count in terms), (3,) * rank, "VALID"),
    }[primitive]
    return Layer(extents, taps, padding=padding, dtype=dtype, **channels)


@pytest.mark.parametrize(
    ("primitive", "terms", "channels"),
    [
        (FORWARD, (3, 3), 512),
        (INPUT_GRADIENT, (3, 3), 512),
        (FORWARD, (96_000,), 1),
        (INPUT_GRADIENT, (96_000,), 1),
        (FILTER_GRADIENT, (625, 640), 1),
        (FILTER_GRADIENT, (625, 640), 16),
    ],
)
@pytest.mark.large
def test_long_flat_sums_do_not_drift(checker, primitive, terms, channels):
    layer = sums_of(terms, primitive, "float32", in_channels=channels, out_channels=channels)
    flat = layer.operands(lambda shape: np.full(shape, 0.1))
    count = np.prod(terms) * (1 if primitive == FILTER_GRADIENT else channels)
    np.testing.assert_allclose(
        compute(checker.session, layer, primitive, flat),
        count * float(np.float32(0.1)) ** 2,
        rtol=tolerance("float32", checker.algorithm),
    )


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize(
    ("terms", "channels"),
    [
        ((4100,), {}),
        ((41, 100), {}),
        ((10, 10, 41), {}),
        ((41, 100), {"groups": 3, "depthwise": True}),
    ],
    ids=["1d", "2d", "3d", "depthwise"],
)
@pytest.mark.large
def test_half_precision_sums_do_not_stall_at_2048(session, primitive, terms, channels):
    layer = sums_of(terms, primitive, "float16", **channels)
    result = compute(session, layer, primitive, layer.operands(np.ones))
    assert np.unique(result).tolist() == [4100]


@pytest.mark.parametrize("depth", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.large
def test_deep_graphs_need_no_recursion(session, depth):
    signal = np.arange(8, dtype="float32").reshape(1, 8, 1)
    negation = tc.constant(np.full((1, 1, 1), -1, "float32"))
    y = x = tc.placeholder("float32", signal.shape)
    for _ in range(depth + 1):
        y = tc.conv1D(y, negation)
    np.testing.assert_array_equal(session.run(y, {x: signal}), -signal)


@pytest.mark.slow
@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.large
def test_offsets_past_two_to_the_31_elements(primitive, channels_first):
    tail = Layer((64,), (3,), 16, 1, channels_first=channels_first, dtype="float16")
    layer = attrs.evolve(tail, extents=(2**27 + 1000,))
    # Untouched zero pages take no memory, so only an input gradient needs the whole 4 GiB.
    whole = layer.operands(lambda shape: np.zeros(shape, layer.dtype))
    assert whole.x.size > 2**31

    def end_of(array):
        return array[..., -64:] if channels_first else array[:, -64:]

    ends = tail.normal_operands()
    for name in ("x", "dy"):
        # The tail starts with a zero, so it cannot tell the zeros before it from padding.
        tail.channels_last(getattr(ends, name))[:, 0] = 0
        end_of(getattr(whole, name))[...] = getattr(ends, name)
    with tc.Session() as session:
        result = compute(session, layer, primitive, whole._replace(w=ends.w))
    if primitive != FILTER_GRADIENT:
        assert not layer.channels_last(result)[:, :2000].any()
        result = end_of(result)
    assert_accurate(result, tail, primitive, ends, "auto")
