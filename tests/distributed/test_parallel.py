"""Data-parallel training on worker processes, beside the same graph in one process."""

import doctest
import os
import signal
import threading

import numpy as np
import pytest

import tfconv as tc
from tests.processes import REPOSITORY
from tests.training.support import Classifier, assert_same, batch, normal
from tfconv import nn, train
from tfconv.distributed import DataParallel

losses = train.losses


def squared(y, t):
    return tc.square(y - t)


LOSSES = {
    "mean": lambda y, t, w: losses.mean_squared_error(y, t),
    "sum": lambda y, t, w: losses.huber(y, t, reduction="sum"),
    "each sample's": lambda y, t, w: losses.mean_squared_error(y, t, reduction="none") * 0.1,
    "largest": lambda y, t, w: losses.mean_squared_error(y, t, reduction="max"),
    "regularised sum": lambda y, t, w: tc.reduce_sum(squared(y, t)) + tc.reduce_sum(w * w),
    "recurrent": lambda y, t, w: tc.reduce_mean(nn.LSTM(2, 2, dropout=0.3)(y[..., None], True)),
    "tied": lambda y, t, w: tc.reduce_max(y - tc.stop_gradient(y) + tc.sign(t)),
    "dropped late": lambda y, t, w: tc.dropout(tc.transpose(squared(y, t)), 0.5, seed=1) * 0.1,
    "flattened": lambda y, t, w: tc.reshape(squared(y, t), [-1]) * 0.1,
    "ratio": lambda y, t, w: 1 - tc.reduce_sum(y * t) / tc.reduce_sum(y * y + t * t),
    "by class": lambda y, t, w: tc.reduce_max(tc.sqrt(tc.reduce_mean(squared(y, t), 0))),
}


def regression(loss=LOSSES["mean"], rows=None, dtype="float64"):
    """A function that makes the same graph in a new session, or in the one that it is given."""
    model = nn.Sequential(
        [nn.Convolution(3, 3), tc.tanh, nn.flatten, nn.Dropout(0.3), head := nn.Dense(2)], seed=1
    )
    x, t = tc.placeholder(dtype, [rows, 5, 5, 2], "x"), tc.placeholder(dtype, [rows, 2], "t")
    y = model(x, training=True)
    total = loss(y, t, head.variables["weights"])
    outputs = {"y": y, "transposed": tc.transpose(y), "hits": tc.reduce_sum(y > t)}
    return lambda engine="numpy": train.TrainingGraph(
        x, outputs, labels=t, loss=total, optimizer=train.SGD(0.02, 0.9), session=tc.Session(engine)
    )


def data(rows, seed=0):
    return {"x": normal(rows, 5, 5, 2, seed=seed), "t": normal(rows, 2, seed=seed + 100)}


@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss_trains_as_in_one_process(client, loss):
    build = regression(LOSSES[loss])
    alone, shared = build(), DataParallel(build(), client, shards=5, engine="numpy")
    for seed, rows in enumerate([11, 3]):  # uneven shards, and fewer samples than shards
        assert_same(shared.step(data(rows, seed)), alone.step(data(rows, seed)), 1e-12)
    assert_same(shared.graph.weights(), alone.weights(), 1e-12)
    assert_same(shared.graph.optimizer_state(), alone.optimizer_state(), 1e-12)
    assert shared.graph.session.step == alone.session.step == 2


def test_fit_on_compiled_kernels_trains_the_graph_that_it_was_given(client):
    build, samples = regression(dtype="float32"), data(20)
    alone, given = build("cpu"), build("cpu")
    histories = [
        graph.fit(samples, 2, 8, validation=samples, progress=False)
        for graph in (alone, DataParallel(given, client))
    ]
    assert_same(*histories, 1e-5)
    assert_same(given.weights(), alone.weights(), 1e-5)


def test_output_gradients_frozen_layers_and_whole_feeds(client):
    x, scale = tc.placeholder("float64", [None, 3], "x"), tc.placeholder("float64", [2], "scale")
    first, second = nn.Dense(4, "tanh", name="first"), nn.Dense(2, name="second")
    y = second(first(x)) * scale
    alone, given = (
        train.TrainingGraph([x, scale], {"y": y}, optimizer=train.Adam(0.1), frozen=first)
        for _ in range(2)
    )
    for graph, stepper in ((alone, alone), (given, DataParallel(given, client, engine="numpy"))):
        for seed in range(2):
            stepper.step_async({"x": normal(5, 3), "scale": [1, 2]}, {"y": normal(5, 2, seed=seed)})
            graph.set_weights({"first/bias": normal(4)})
            graph.optimizer = train.SGD(0.3)
    assert_same(given.weights(), alone.weights(), 1e-10)


def test_batch_statistics_are_each_shards_own(client):
    built = Classifier.build()
    alone, halves = (built.graph(train.SGD(0.1)) for _ in range(2))
    twice = {name: np.concatenate([array] * 2) for name, array in batch().items()}
    alone.step(twice)
    DataParallel(halves, client, engine="numpy").step(twice)
    assert_same(halves.weights(), alone.weights(), 1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, t, w: tc.reduce_sum(y / tc.reduce_sum(t)), "divide .* applies a reduction"),
        (lambda y, t, w: y / tc.cast(tc.shape(y)[0], y.dtype), "divide .* or a count"),
        (lambda y, t, w: y * t / tc.reduce_mean(t), "divide .* applies a reduction"),
        (
            lambda y, t, w: y * tc.cast(tc.cast(t > 0, "int64") * tc.shape(t)[0] > 5, y.dtype),
            "or a count",
        ),
        (lambda y, t, w: tc.matmul(y, t, transpose_b=True), "matmul .* relates the samples"),
        (lambda y, t, w: squared(y[::-1], t), "slice .* relates the samples"),
        (lambda y, t, w: tc.concat([y, t], 0), "concat .* relates the samples"),
        (lambda y, t, w: tc.conv1D(y[None], np.ones((3, 2, 1)), padding=1), "conv1D .* another"),
        (lambda y, t, w: nn.LSTM(2, batch_first=False)(y[:, None]), "shards: lstm"),
        (lambda y, t, w: tc.matmul(y, t, transpose_a=True), "matmul .* combines samples"),
        (lambda y, t, w: tc.reshape(y, [2, -1]), "reshape .* relates the samples"),
        (lambda y, t, w: tc.reshape(y, [4, 2]), "the graph fixes its size"),
    ],
)
def test_a_graph_that_mixes_samples_is_refused_by_name(client, loss, message):
    with pytest.raises(tc.Error, match=message):
        DataParallel(regression(loss)(), client).step(data(4))


def test_bad_input_is_named_and_changes_nothing(client):
    graph = regression()()
    shared, before = DataParallel(graph, client, engine="numpy"), graph.weights()
    with pytest.raises(tc.ShapeError, match="all of one length"):
        shared.step(data(4) | {"t": normal(3, 2)})
    with pytest.raises(tc.ArgumentError, match="no feed for the placeholder 't'"):
        shared.step({"x": data(4)["x"]})
    with pytest.raises(tc.ShapeError, match="first extent is None"):
        DataParallel(regression(rows=4)(), client).step(data(4))
    with pytest.raises(tc.ArgumentError, match="engine 'gpu'"):
        DataParallel(graph, client, engine="gpu")
    assert_same(graph.weights(), before)


def test_a_workers_error_arrives_and_changes_nothing(client):
    graph = Classifier.build().graph(train.SGD(0.1))
    before = graph.weights()
    with pytest.raises(tc.ArgumentError, match="the classes are 0 to 2"):
        DataParallel(graph, client, engine="numpy").step(batch() | {"digit": np.arange(8)})
    assert_same(graph.weights(), before)
    assert graph.session.step == 0


def test_killing_a_worker_loses_nothing(client):
    build, samples = regression(), data(120)
    alone, shared = build(), DataParallel(build(), client, engine="numpy")
    victim = min(client.run(os.getpid).values())

    def batches(on_the_fifth):
        for start in range(0, 120, 6):
            if start == 24:
                on_the_fifth()
            yield {name: array[start : start + 6] for name, array in samples.items()}

    alone.fit(batches(lambda: None), progress=False)
    kill = threading.Timer(0.02, os.kill, (victim, signal.SIGKILL))  # in the middle of a step
    shared.fit(batches(kill.start), progress=False)
    client.wait_for_workers(2)
    assert victim not in client.run(os.getpid).values()
    assert_same(shared.graph.weights(), alone.weights(), 1e-12)


def test_the_page_runs(client):
    page = str(REPOSITORY / "docs" / "scale.md")
    outcome = doctest.testfile(page, module_relative=False, globs={"client": client})
    assert outcome.attempted
    assert not outcome.failed
