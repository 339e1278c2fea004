"""Tiled equals untiled, whatever the chunks."""

import os
import signal
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests import harness, oracle
from tests.strategies import layers
from tests.training.support import normal
from tfconv import distributed
from tfconv.ops.options import BOUNDARIES

SEEDS = st.integers(0, 2**32)


def chunked(array, seed):
    """Up to three chunks on each axis, of any sizes."""
    random = np.random.default_rng(seed)
    cuts = [
        np.unique([0, n, *random.integers(n + 1, size=random.integers(3))]) for n in array.shape
    ]
    return da.from_array(array, tuple(tuple(np.diff(each).tolist()) or (0,) for each in cuts))


def check(fetches, feeds, seed):
    lazy = {tensor: chunked(array, [seed, n]) for n, (tensor, array) in enumerate(feeds.items())}
    results = distributed.evaluate(fetches, lazy, engine="numpy")
    expected = tc.Session("numpy").run(fetches, feeds)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(
            result.compute(scheduler="sync"), wanted, 1e-10, 1e-10, strict=True
        )


@settings(max_examples=3 * settings().max_examples)
@given(layers(ranks=(1, 2), dtypes=["float64"]), st.sampled_from(BOUNDARIES), SEEDS)
def test_a_convolution_and_both_gradients(layer, boundary, seed):
    operands = layer.normal_operands()
    x, dy = (tc.placeholder("float64", [None] * (layer.rank + 2)) for _ in range(2))
    w = tc.constant(operands.w)
    op = harness.build(layer, oracle.FORWARD, (x, w, dy)).op
    build = tc.depthwiseConv2dNative if layer.depthwise else tc.conv
    options = {key: getattr(op, key) for key in ("padding", "data_format", "strides", "dilations")}
    y = build(x, w, boundary="constant" if layer.padding == "VALID" else boundary, **options)
    check([y, *tc.gradients(y, [x, w], dy)], {x: operands.x, dy: operands.dy}, seed)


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


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x - tc.reduce_mean(x, 1, keepdims=True), "reduce_sum.*axis 1"),
        (lambda x: tc.reshape(x, [-1]), "reshape.*axis 1"),
        (lambda x: tc.dropout(x, 0.5), "random_uniform"),
        (lambda x: x + tc.placeholder("float32", [], "other"), "no feed for 'other'"),
    ],
)
def test_what_cannot_be_tiled_is_refused_by_name(build, message):
    x = tc.placeholder("float32", [None] * 3)
    with pytest.raises(tc.ArgumentError, match=message):
        distributed.evaluate(build(x), {x: da.ones((2, 8, 3), chunks=(2, 4, 3))})


def dying_once(chunk, flag, block_id):
    if block_id[1] == 2 and not Path(flag).exists():
        Path(flag).touch()
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


@pytest.mark.slow
def test_a_cluster_loses_nothing_with_a_worker(tmp_path):
    from dask.distributed import Client, LocalCluster

    array, x = (
        normal(1, 24, 20, 2, dtype="float64"),
        tc.placeholder("float64", [None, None, None, 2]),
    )
    w = tc.constant(normal(3, 3, 2, 2, dtype="float64"))
    y = tc.relu(tc.conv2D(x, w, padding="SAME", boundary="reflect"))
    fetches, flag = [y, *tc.gradients(y, [w])], tmp_path / "killed"
    lazy = da.from_array(array, (1, 6, 10, 2)).map_blocks(dying_once, str(flag), meta=array[:0])
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        results = da.compute(*distributed.evaluate(fetches, {x: lazy}))
    assert flag.exists()
    for result, expected in zip(results, tc.evaluate(fetches, {x: array}), strict=True):
        np.testing.assert_allclose(result, expected, 1e-10, 1e-10)
