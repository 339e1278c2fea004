"""Tiled equals untiled, whatever the chunks."""

import os
import signal
from pathlib import Path

import attrs
import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests import harness, oracle
from tests.strategies import layers
from tests.training.support import normal
from tfconv import distributed, nn, train
from tfconv.distributed.recipes import Recipe
from tfconv.ops.options import BOUNDARIES

SEEDS = st.integers(0, 2**32)


def chunked(array, seed):
    """Up to three chunks on each axis, of any sizes, 0 too."""
    random = np.random.default_rng(seed)
    cuts = [np.sort([0, n, *random.integers(n + 1, size=random.integers(3))]) for n in array.shape]
    return da.from_array(array, tuple(tuple(np.diff(each).tolist()) for each in cuts))


def lazily(fetches, feeds, seed, engine="numpy"):
    lazy = {tensor: chunked(array, [seed, n]) for n, (tensor, array) in enumerate(feeds.items())}
    return distributed.evaluate(fetches, lazy, engine=engine)


def check(fetches, feeds, seed):
    assert_right(lazily(fetches, feeds, seed), fetches, feeds)


def assert_right(lazy, fetches, feeds, scheduler="sync"):
    expected = tc.Session("numpy").run(fetches, feeds)
    results = dask.compute(*lazy, scheduler=scheduler)
    for array, result, wanted in zip(lazy, results, expected, strict=True):
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(result, wanted, 1e-10, 1e-10, strict=True)


def images(*shape, seed=0):
    """A placeholder that fixes only the last extent, and an array for it."""
    x = tc.placeholder("float64", [*[None] * (len(shape) - 1), shape[-1]])
    return x, normal(*shape, seed=seed, dtype="float64")


def weights(*shape):
    return tc.constant(normal(*shape, dtype="float64"))


def three_passes(layer, boundary, operands):
    """The fetches, and feeds for all three operands."""
    x, w, dy = (tc.placeholder(layer.dtype, [None] * array.ndim) for array in operands)
    op = harness.build(layer, oracle.FORWARD, (x, operands.w, dy)).op
    build = tc.depthwiseConv2dNative if layer.depthwise else tc.conv
    options = {key: getattr(op, key) for key in ("padding", "data_format", "strides", "dilations")}
    y = build(x, w, boundary="constant" if layer.padding == "VALID" else boundary, **options)
    return [y, *tc.gradients(y, [x, w], dy)], dict(zip((x, w, dy), operands, strict=True))


@settings(max_examples=3 * settings().max_examples)
@given(layers(ranks=(1, 2), dtypes=["float64"]), st.sampled_from(BOUNDARIES), SEEDS)
def test_a_convolution_and_both_gradients(layer, boundary, seed):
    check(*three_passes(layer, boundary, layer.normal_operands()), seed)


@given(layers(ranks=(2, 1, 3), dtypes=["float32"]), st.sampled_from(BOUNDARIES), SEEDS)
def test_a_cluster_keeps_the_local_bound(client, layer, boundary, seed):
    operands = layer.normal_operands()
    results = dask.compute(
        *lazily(*three_passes(layer, boundary, operands), seed, "cpu"), scheduler=client
    )
    wide, reference = attrs.evolve(layer, dtype="float64"), tc.Session("numpy")
    exact = reference.run(*three_passes(wide, boundary, operands))
    # The sum of |x w| over a window is no larger than the scale that is promised.
    scales = reference.run(*three_passes(wide, boundary, oracle.Operands(*map(abs, operands))))
    for result, wanted, scale in zip(results, exact, scales, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, "float32")
        assert (abs(result - wanted) <= harness.tolerance("float32", "auto") * scale).all()


def u_net(x):
    def conv(x, features, **options):
        w = normal(3, 3, x.shape[-1], features, dtype="float64") / 3
        return tc.tanh(tc.bias_add(tc.conv2D(x, w, padding="SAME", **options), w[0, 0, 0]))

    skip = conv(x, 3, boundary="wrap")
    low = conv(tc.max_pool(skip, 3, 2, "SAME"), 2, dilations=2)
    low = low + tc.avg_pool(low, 3, 1, "SAME")
    up = tc.conv_transpose(low, normal(2, 2, 2, 2, dtype="float64"), strides=2)
    return tc.softmax(conv(tc.concat([skip, up, tc.resize(low, [12, 10])], 3), 2) @ np.eye(2)[::-1])


@settings(max_examples=3)
@given(SEEDS)
def test_a_fully_convolutional_network_and_its_input_gradient(seed):
    x = tc.placeholder("float64", [None, None, None, 2])
    y = u_net(x)
    check([y, *tc.gradients(y * y, [x])], {x: normal(1, 12, 10, 2, dtype="float64")}, seed)


@given(SEEDS)
def test_ops_that_move_cells(seed):
    x = tc.placeholder("float64", [None, None])
    padded = tc.pad(x, [(5, -2), (0, 3)], constant_values=7)
    moved = [x, padded, x[::-2, 1:], tc.transpose(x)[None], tc.gather(x, [6, -1, 0]), tc.shape(x)]
    check(
        [*moved, x[:0], x[4], *tc.gradients(x[:, 2] ** 2, [x]), tc.reduce_max(x, 1)],
        {x: normal(9, 8, dtype="float64")},
        seed,
    )


def test_it_is_lazy_and_keeps_the_chunks_and_the_variables_of_now():
    reads, session = [], tc.Session()
    volume = da.ones((1, 40, 30, 4), chunks=(1, 16, 10, 2), dtype="float32")
    noted = volume.map_blocks(lambda chunk: reads.append(1) or chunk, meta=volume._meta)
    x, w = tc.placeholder("float32", [None] * 4), tc.variable(np.ones((3, 3, 4, 1), "float32"))
    y = distributed.evaluate(tc.conv2D(x, w, padding="SAME"), {x: noted}, session=session)
    assert (y.chunks, reads) == (((1,), (16, 16, 8), (10, 10, 10), (1,)), [])
    session.write({w: np.zeros(w.shape)})
    np.testing.assert_allclose(y[0, 1:15, 1:9].compute(), 36, 1e-5)
    assert len(reads) == 8  # of 18


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_layers_and_the_gradients_of_all_their_variables(layout):
    def arranged(tensor):
        return tc.transpose(tensor, [0, 2, 3, 1]) if layout == "NCHW" else tensor

    shape = (2, 4, 9, 8) if layout == "NCHW" else (2, 9, 8, 4)
    x, labels = tc.placeholder("float64", shape), tc.placeholder("int64", [2, 9, 8])
    model = nn.Sequential([
        lambda x: x + tc.softmax(x, layout.index("C")),
        nn.Convolution(3, 3, strides=(1, 2), padding="SAME", boundary="edge", data_format=layout),
        nn.BatchNorm(data_format=layout),
        nn.Dropout(0.5),
        lambda x: tc.avg_pool(tc.relu(x), 3, 1, "SAME", layout),
        nn.Convolution(2, (1, 2), strides=(1, 2), transposed=True, data_format=layout),
        arranged,
        nn.Dense(3),
    ])  # fmt: skip
    logits = model(x)
    loss = train.losses.softmax_cross_entropy(logits, labels)
    trainable = [each for each in model.variables.values() if each.op.trainable]
    fetches = [logits, *tc.gradients(loss, [x, *trainable])]
    feeds = {x: normal(*shape, dtype="float64"), labels: np.arange(144).reshape(2, 9, 8) % 3}
    lazy = {x: da.from_array(feeds[x], (1, 3, 5, 3)), labels: da.from_array(feeds[labels], 5)}
    assert_right(distributed.evaluate(fetches, lazy, engine="numpy"), fetches, feeds)


@given(SEEDS)
def test_sums_that_keep_split_axes_and_what_reads_a_sum(seed):
    (x, array), (offsets, values) = images(3, 7, 2), images(7, 1, seed=1)
    w = weights(3, 2, 2)
    dw, doffsets = tc.gradients((tc.conv1D(x, w, padding="SAME") + offsets) ** 2, [w, offsets])
    fetches = [doffsets, dw, dw, tc.conv1D(x, dw), *tc.gradients(dw**2, [w])]
    check(fetches, {x: array, offsets: values}, seed)


def test_an_empty_batch():
    (x, array), w, bias = images(0, 12, 2), weights(3, 2, 2), weights(2)
    y = tc.conv1D(x, w, padding="SAME", boundary="edge") + bias
    fetches = [y, *tc.gradients(y, [x, w, bias])]
    assert_right(distributed.evaluate(fetches, {x: da.from_array(array, 4)}), fetches, {x: array})


def test_half_precision_sums_are_rounded_once():
    x = tc.placeholder("float16", [1, None, 1])
    w, bias = tc.constant(np.ones((1, 1, 1), "float16")), tc.constant(np.zeros(1, "float16"))
    # Each half's part is beyond float16's range.
    array = np.repeat([60_000, -60_000, 2], [512, 512, 1]).astype("float16")[None, :, None]
    sums = tc.gradients(tc.conv1D(tc.ones_like(x), w) + bias, [w, bias], x)
    lazy = distributed.evaluate(sums, {x: da.from_array(array, 512)}, engine="numpy")
    assert [each.compute().item() for each in lazy] == [2, 2]


@pytest.mark.parametrize(
    ("build", "chunks"),
    [
        (tc.conv1D, (10, 10, 10, 8)),
        (lambda x, w: tc.conv1D(x, w, padding="FULL", boundary="wrap"), (10, 10, 10, 10, 2)),
        (lambda x, w: tc.conv1D(x, w, strides=2), (5, 5, 5, 4)),
        (lambda x, w: tc.conv_transpose(x, w, strides=2), (20, 20, 20, 20, 1)),
        (lambda x, w: tc.resize(x, scale=1.5), (15, 15, 15, 15)),
        (lambda x, w: x[:, 3:15], (10, 2)),
        (lambda x, w: tc.concat([x, x], 1), (10,) * 8),
        (lambda x, w: tc.gradients(tc.conv1D(x, w), [x])[0], (10,) * 4),
    ],
)
def test_regular_chunks_stay_regular(build, chunks):
    x, array = images(1, 40, 2)
    y = build(x, weights(3, 2, 2))
    lazy = distributed.evaluate(y, {x: da.from_array(array, (1, 10, 2))}, engine="numpy")
    assert lazy.chunks == ((1,), chunks, (2,))
    assert_right([lazy], [y], {x: array})


def test_channels_merge_around_a_skip_connection():
    x, array = images(1, 40, 2)
    y = x + tc.conv1D(x, weights(3, 2, 2), padding="SAME")
    assert distributed.evaluate(y, {x: da.from_array(array, (1, 20, 1))}).numblocks == (1, 2, 1)


@pytest.fixture
def recipes(monkeypatch):
    """Those that are compiled in this process."""
    compiled, original = [], Recipe.compile
    monkeypatch.setattr(
        Recipe, "compile", lambda self, *rest: compiled.append(self) or original(self, *rest)
    )
    return compiled


def test_tiles_of_one_shape_share_a_function(recipes):
    x, array = images(1, 200, 2)
    y = tc.resize(tc.conv1D(x, weights(3, 2, 2), padding="SAME", boundary="reflect"), scale=2)
    lazy = distributed.evaluate([y], {x: da.from_array(array, 10)}, engine="numpy")
    assert_right(lazy, [y], {x: array})
    assert len(recipes) == 3  # the two ends, and the rest


def test_fetches_compute_what_they_share_once(recipes):
    (x, array), w = images(1, 20, 2), weights(3, 2, 2)
    hidden = tc.conv1D(x, w, padding="SAME", name="shared")
    fetches = [tc.relu(hidden), tc.max_pool(hidden, 2), *tc.gradients(hidden**2, [w])]
    lazy = distributed.evaluate(fetches, {x: da.from_array(array, 10)}, engine="numpy")
    assert_right(lazy, fetches, {x: array})
    assert [step.result.name for each in recipes for step in each.steps].count("shared") == 2


def test_no_tile_of_a_long_signal_needs_all_of_it():
    x, w, bias = tc.placeholder("float64", [1, None, 1]), weights(3, 1, 1), weights(1)
    y = tc.conv1D(x, w, padding="SAME", boundary="wrap") + bias
    length = 10**12
    signal = da.ones((1, length, 1), chunks=(1, (5, 5, length - 20, 5, 5), 1))
    lazy, dx = (distributed.evaluate(t, {x: signal}) for t in (y, *tc.gradients(y, [x])))
    total = tc.evaluate(tc.reduce_sum(w))
    np.testing.assert_allclose(lazy[0, :5].compute(), total + tc.evaluate(bias)[0])
    np.testing.assert_allclose(dx[0, -5:].compute(), total)


def test_sums_of_a_linear_layer_follow_the_input(recipes):
    (x, array), w, bias = images(1, 40, 2), weights(3, 2, 2), weights(2)
    fetches = tc.gradients(tc.conv1D(x, w) + bias, [w, bias])
    lazy = distributed.evaluate(fetches, {x: da.from_array(array, 10)}, engine="numpy")
    assert_right(lazy, fetches, {x: array})
    assert max(blank.shape[1] for each in recipes for blank in each.arguments) == 12


def test_a_tensor_whose_shape_alone_is_read_needs_no_feed():
    x, (dy, array) = tc.placeholder("float64", [1, 12, 2]), images(1, 10, 2)
    check(tc.gradients(tc.conv1D(x, weights(3, 2, 2)), [x], dy), {dy: array}, seed=1)


@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i2", "float16", ">f4", ">f8"])
def test_feeds_are_converted(dtype):
    (x, array), (other, plain) = images(2, 9, 2), images(2, 9, 2, seed=1)
    array, fetches = abs(array * 3).astype(dtype), [x, tc.conv1D(x * other, weights(3, 2, 2))]
    lazy = distributed.evaluate(fetches, {x: da.from_array(array, 4), other: plain}, engine="numpy")
    assert_right(lazy, fetches, {x: array, other: plain})


ONES = da.ones((2, 8, 3), chunks=(2, 4, 3))


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        (ONES[:, ONES[0, :, 0] > 0], tc.ShapeError, "compute_chunk_sizes"),
        (ONES[0], tc.ShapeError, r"shape \[8, 3\]"),
        (ONES.astype(complex), tc.DTypeError, "tc.cast"),
        (ONES.astype(object), tc.DTypeError, "numbers"),
        (da.ma.masked_equal(ONES, 0), tc.ArgumentTypeError, "masked"),
        (dask.delayed(np.ones)((2, 8, 3)), tc.ArgumentTypeError, "lazy Delayed"),
    ],
    ids=["unknown", "rank", "complex", "object", "masked", "delayed"],
)
def test_a_bad_feed_is_refused_at_the_call(feed, error, message):
    x = tc.placeholder("float32", [None] * 3, "image")
    with pytest.raises(error, match=f"'image'.*{message}"):
        distributed.evaluate(x + 1, {x: feed})


def test_a_masked_dask_array_is_refused_as_a_plain_operand():
    with pytest.raises(tc.ArgumentTypeError, match="masked"):
        tc.constant(da.ma.masked_equal(ONES, 0))


def test_a_masked_chunk_is_refused_though_the_array_does_not_declare_it():
    x = tc.placeholder("float64", [None] * 3)
    masked = ONES.map_blocks(np.ma.masked_equal, 0, meta=np.empty((0, 0, 0)))
    with pytest.raises(tc.ArgumentTypeError, match="masked"):
        distributed.evaluate(x + 1, {x: masked}, engine="numpy").compute()


@pytest.mark.parametrize("option", ["engine", "algorithm"])
def test_a_bad_option_is_refused_at_the_call(option):
    x = tc.placeholder("float32", [None] * 3)
    with pytest.raises(tc.ArgumentError, match=f"{option} .*'fast'"):
        distributed.evaluate(x + 1, {x: ONES}, **{option: "fast"})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x - tc.reduce_mean(x, 1, keepdims=True), "reduce_sum.*axis 1"),
        (lambda x: tc.reshape(x, [-1]), "reshape.*axis 1"),
        (lambda x: np.ones((2, 8)) @ x, "matmul.*axis 1"),
        (
            lambda x: tc.softmax(tc.max_pool(tc.transpose(x, [0, 2, 1]), 1, data_format="NCW")),
            "reduce_max.*axis 2",
        ),
        (lambda x: tc.dropout(x, 0.5), "random_uniform"),
        (lambda x: x + tc.placeholder("float32", [], "other"), "no feed for 'other'"),
    ],
)
def test_what_cannot_be_tiled_is_refused_by_name(build, message):
    x = tc.placeholder("float32", [None] * 3)
    with pytest.raises(tc.ArgumentError, match=message):
        distributed.evaluate(build(x), {x: ONES})


def a_layer_and_its_gradient(x):
    w = weights(3, 3, 2, 2)
    y = tc.relu(tc.conv2D(x, w, padding="SAME", boundary="reflect"))
    return [y, *tc.gradients(y, [w])]


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_the_local_schedulers(scheduler):
    x, array = images(1, 24, 20, 2)
    fetches = a_layer_and_its_gradient(x)
    lazy = distributed.evaluate(fetches, {x: da.from_array(array, 6)}, engine="numpy")
    with dask.config.set(num_workers=2):
        assert_right(lazy, fetches, {x: array}, scheduler)


@pytest.mark.slow
def test_a_cluster_loses_nothing_with_a_worker(client, tmp_path):
    def dying_once(chunk, flag, block_id):
        if block_id[1] == 2 and not Path(flag).exists():
            Path(flag).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    (x, array), flag = images(1, 24, 20, 2), tmp_path / "killed"
    fetches = a_layer_and_its_gradient(x)
    lazy = da.from_array(array, (1, 6, 10, 2)).map_blocks(dying_once, str(flag), meta=array[:0])
    assert_right(distributed.evaluate(fetches, {x: lazy}), fetches, {x: array}, client)
    assert flag.exists()
    client.wait_for_workers(2)
