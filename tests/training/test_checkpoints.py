import os
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tfconv as tc
from tests.processes import linux_only, run_python
from tests.training.support import Classifier, assert_same, batch, normal
from tfconv import nn, train
from tfconv.train import checkpoints


def state_of(graph):
    return graph.weights() | graph.optimizer_state() | {"step": graph.session.step}


@pytest.fixture
def path(tmp_path):
    graph = Classifier.build().graph(train.Adam())
    graph.step(batch())
    graph.save(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_resuming_gives_the_same_bits(path):
    # Unseeded, so the second model starts with other weights and another dropout.
    first, second = (Classifier.build(None, 200).graph(train.Adam(amsgrad=True)) for _ in range(2))
    data = batch(size=20)
    first.fit(data, 2, 8, progress=False)
    first.learning_rate = 0.02
    first.save(path)
    second.restore(path)
    assert first.fit(data, 2, 8, progress=False) == second.fit(data, 2, 8, progress=False)
    assert_same(state_of(first), state_of(second))


def test_a_bare_model_takes_a_graphs_checkpoint_before_or_without_minimize(path):
    built, session, optimizer = Classifier.build(5), tc.Session(), train.Adam()
    train.load_checkpoint(path, session, built.model)
    train.load_checkpoint(path, session, built.model, optimizer)
    stored = safetensors.numpy.load_file(path)
    weights = built.model.variables["head/weights"]
    assert (session.run(weights) == stored["variables/head/weights"]).all()
    assert (
        session.run(optimizer.slots(weights)["mean"]) == stored["optimizer/head/weights/mean"]
    ).all()


def test_unnamed_variables_go_by_their_order(path):
    session, later = tc.Session(), [tc.variable(0.0), tc.variable(0.0)]
    train.save_checkpoint(path, session, [tc.variable(1.0), tc.variable(2.0)])
    train.load_checkpoint(path, session, later)
    assert session.run(later) == [1, 2]


def test_a_checkpoint_of_format_1_loads():
    w, optimizer, session = (
        tc.variable(np.zeros(2, "float32"), "w"),
        train.SGD(9, 0.5),
        tc.Session(),
    )
    train.load_checkpoint(
        Path(__file__).with_name("checkpoint-1.safetensors"), session, w, optimizer
    )
    assert (session.run(w).tolist(), session.step) == ([0.5, 1], 7)
    session.run(optimizer.apply({w: [2, 4]}))
    assert (session.run(w).tolist(), session.run(optimizer.iterations)) == ([-0.25, -0.5], 2)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:40], "damaged"),
        (lambda data: flip(data, len(data) - 50), "checksum"),
        (lambda data: data.replace(b'step\\": 1', b'step\\": 2'), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "version 2"),
        (lambda data: safetensors.numpy.save({"w": np.ones(1)}), "not a tfconv checkpoint"),
    ],
)
def test_a_damaged_file_changes_nothing(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    graph = Classifier.build(1).graph(train.Adam())
    before = state_of(graph)
    with pytest.raises(train.InvalidFileError, match=message):
        graph.restore(path)
    assert_same(state_of(graph), before)


@pytest.mark.parametrize(
    ("hidden", "optimizer", "message"),
    [
        (9, train.Adam(), r"5/weights' is float32\[64, 8\]"),
        (8, train.Adam(amsgrad=True), "lacks .*largest_mean_square"),
        (8, train.SGD(), "state of Adam"),
    ],
)
def test_a_mismatched_file_changes_nothing(path, hidden, optimizer, message):
    graph = Classifier.build(1, hidden).graph(optimizer)
    before = state_of(graph)
    with pytest.raises(train.InvalidFileError, match=message):
        graph.restore(path)
    assert_same(state_of(graph), before)


_DYING = """
import os, resource, signal, sys
import numpy as np, tfconv as tc
from tfconv import nn, train
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
session, w = tc.Session("numpy"), tc.variable(np.ones(100_000))
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
train.save_checkpoint(sys.argv[1], session, w)
"""


@linux_only
def test_a_kill_halfway_through_a_save_leaves_the_last_checkpoint(path):
    before = path.read_bytes()
    run_python("-B", "-c", _DYING, path, status=-signal.SIGKILL)
    assert sorted(each.stat().st_size for each in path.parent.iterdir()) == [len(before), 300_000]
    assert path.read_bytes() == before
    assert checkpoints.FORMAT.read(os.fspath(path))[1]["random_step"] == 1


def test_a_failed_step_leaves_the_random_draws_for_the_next(session):
    graph = Classifier.build().graph(train.SGD(0.1), session=session)
    before = state_of(graph)
    with pytest.raises(tc.Error):
        graph.step(batch() | {"digit": np.full(8, 7)})
    assert_same(state_of(graph), before)
    graph.step(batch())
    assert session.step == 1


def test_arguments_in_the_wrong_order_are_named(path):
    layer = nn.Dense(1)
    with pytest.raises(tc.ArgumentTypeError, match="a layer and then a path"):
        nn.save(path, layer)
    with pytest.raises(tc.ArgumentTypeError, match="must be a file's path"):
        train.load_checkpoint(layer, tc.Session(), layer)


def test_unnamed_layers_keep_their_weights_however_the_graph_reaches_them(path):
    x, first, second = tc.placeholder("float32", [None, 4], "x"), nn.Dense(4), nn.Dense(4)
    outputs, feeds = {"first": first(x), "second": second(x)}, {"x": normal(2, 4)}
    saved = train.TrainingGraph(x, outputs, loss=outputs["second"] - outputs["first"])
    saved.save(path)
    restored, session = train.TrainingGraph(x, outputs), tc.Session()
    expected = restored.predict(feeds)
    restored.restore(path)
    train.load_checkpoint(path, session, [second, first])
    assert_same(restored.predict(feeds), expected)
    assert_same(session.run(outputs, {x: feeds["x"]}), expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_graph_has_its_models_variables_under_their_paths(training):
    x, inner = tc.placeholder("float32", [None, 4]), nn.Dense(4)
    body = nn.Sequential([nn.Dense(4), nn.Dropout(0), nn.Dropout(0.5)])
    body(x)
    model = nn.Sequential([body, lambda y: y + inner(y), nn.Dense(2)])
    assert train.TrainingGraph(x, model(x, training)).variables == model.variables
    assert {"0/0/weights", "0/1/seed", "called_0/weights"} < model.variables.keys()


def test_an_unfrozen_graph_takes_the_variables_alone(path):
    built = Classifier.build()
    frozen = built.graph(train.Adam(), frozen=built.model[:3])
    frozen.step(batch())
    frozen.save(path)
    whole = built.graph(train.Adam())
    whole.restore(path, optimizer=False)
    assert_same(whole.weights(), frozen.weights())


def test_a_save_keeps_links_and_permissions(path):
    graph, link = Classifier.build().graph(), path.with_name("latest")
    path.touch()
    path.chmod(0o600)
    link.symlink_to(path)
    graph.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    graph.restore(path)
    with pytest.raises(FileNotFoundError, match="absent'"):
        graph.save(path.with_name("absent") / "file")


def test_an_optimizer_of_the_wrong_type_is_named(tmp_path):
    with pytest.raises(tc.ArgumentTypeError, match="optimizer"):
        train.save_checkpoint(tmp_path / "file", tc.Session("numpy"), tc.variable(1.0), train.Adam)
