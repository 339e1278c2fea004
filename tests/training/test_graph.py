import threading

import numpy as np
import pytest

import tfconv as tc
from tests.training.support import Classifier, assert_same, batch, normal
from tfconv import nn, train
from tfconv.engines.numpy import NumpyEngine


def momentum():
    return train.SGD(0.1, 0.9)


def test_a_step_is_minimize_and_is_the_three_calls():
    built, session = Classifier.build(), tc.Session()
    whole, parted, step = built.graph(momentum()), built.graph(), momentum().minimize(built.loss)
    parted.optimizer = momentum()
    for seed in range(3):
        session.run(step, built.feeds(seed))
        assert_same(whole.step(batch(seed)), parted.forward(batch(seed)), 1e-5)
        parted.gradient()
        parted.update()
    assert_same(whole.weights(), session.run(built.model.variables), 1e-5)
    assert_same(whole.weights(), parted.weights(), 1e-5)
    assert_same(whole.optimizer_state(), parted.optimizer_state(), 1e-5)


def test_the_three_calls_repeat_no_product(monkeypatch):
    ran, convolution = [], NumpyEngine.convolution

    def recording(engine, problem):
        ran.append((problem.primitive, problem.geometry))
        return convolution(engine, problem)

    monkeypatch.setattr(NumpyEngine, "convolution", recording)
    built = Classifier.build()
    graph = built.graph(momentum(), session=tc.Session("numpy"))
    graph.forward(batch())
    graph.gradient(["image", built.model["head"]])
    graph.update()
    assert len(ran) == len(set(ran)) == 9
    assert graph.session.step == 1


def test_gradients_by_input_layer_tensor_and_parameter():
    built = Classifier.build()
    graph, norm, feeds = built.graph(), built.model["norm"], batch()
    ((result, source),) = norm.built.sources.items()
    graph.forward(feeds)["logits"].fill(0)
    feeds["image"].fill(0)
    found = graph.gradient(["image", norm, built.logits])
    wanted = [built.image, source, result, built.logits, norm.variables["norm/scale"]]
    expected = tc.Session().run(tc.gradients(built.loss, wanted), built.feeds())
    got = found["image"], *found[norm][:2], found[built.logits], found["norm/scale"]
    for pair in zip(got, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)
    assert list(found[norm].parameters) == ["norm/scale", "norm/offset"]
    assert "norm/mean" not in found


def test_frozen_layers_and_stopped_gradients_stay_as_they_are():
    built = Classifier.build()
    (before_head,) = built.model["head"].built.sources.values()
    for options, changed in [
        ({"frozen": [built.model["norm"], built.model["5"]]}, {"conv", "head"}),
        ({"stop_gradients": before_head}, {"head", "norm"}),  # the statistics still move
    ]:
        graph = built.graph(train.AdamW(0.1), **options)
        before = graph.weights()
        graph.step(batch())
        moved = {name for name, after in graph.weights().items() if (after != before[name]).any()}
        assert {name.split("/")[0] for name in moved} == changed
        assert "norm/scale" not in moved


def test_predict_is_the_model_in_inference():
    built = Classifier.build()
    graph, image = built.graph(momentum()), batch()["image"]
    graph.step(batch())
    before = graph.weights()
    expected = graph.session.run(built.model(image))
    assert_same(graph.predict({"image": image}), {"logits": expected}, 1e-6)
    assert list(graph.predict(batch())) == ["logits", "loss"]
    assert_same(graph.weights(), before)


def test_inputs_can_be_trained_or_constant_and_labels_weighted():
    x, scale, t, weights = (tc.placeholder("float32", [None], name) for name in "xstw")
    graph = train.TrainingGraph(
        [x, scale], labels=t, label_weights=weights, optimizer=train.SGD(0.125),
        loss=train.losses.mean_squared_error(x * scale, t, weights=weights, reduction="sum"),
        trainable_inputs={"x": [0, 0]}, constants={scale: [2, 2]},
    )  # fmt: skip
    assert graph.step({"t": [6, 8], "w": [1, 0]})["loss"] == 36
    assert graph.weights()["x"].tolist() == [3, 0]


def halves(session):
    x, hidden, t = (tc.placeholder("float32", [None, 3], name) for name in ("x", "hidden", "t"))
    first, second = nn.Dense(3, "tanh", name="a", seed=0), nn.Dense(3, name="b", seed=1)
    options = {"optimizer": train.SGD(0.5), "session": session}
    loss = train.losses.huber(second(hidden), t)
    return (
        train.TrainingGraph(x, {"hidden": first(x)}, **options),
        train.TrainingGraph(hidden, loss=loss, labels=t, **options),
    )


def test_linking_is_passing_a_gradient_by_hand():
    x, t = normal(4, 3), normal(4, 3, seed=1)
    body, head = halves(tc.Session())
    head.forward(body.forward({"x": x}) | {"t": t})
    body.gradient(output_gradients={"hidden": head.gradient("hidden")["hidden"]})
    body.update()
    head.update()
    linked = train.TrainingGraph.link(*halves(tc.Session()))
    before = linked.weights()
    linked.step({"x": x, "t": t})
    assert_same(linked.weights(), body.weights() | head.weights(), 1e-6)
    assert (before["a/weights"] != linked.weights()["a/weights"]).all()


def test_supplied_gradients_and_preset_state():
    x, w = tc.placeholder("float64", [2], "x"), tc.variable([1.0, 1.0], "w")
    graph = train.TrainingGraph(x, {"y": x * w}, loss=w, optimizer=train.SGD(1, 0.5))
    graph.set_optimizer_state({"w/momentum": [10, 20]})
    graph.step({x: [2, 3]}, {"y": [1, 0]})
    assert graph.weights()["w"].tolist() == [1 - 5 - 3, 1 - 10 - 1]
    graph.set_weights({"w": [0, 0]})
    graph.learning_rate = 2
    graph.forward({x: [2, 3]})
    graph.gradient()
    graph.update({"w": [1, -1]})
    assert graph.weights()["w"].tolist() == [-4 - 2, -5.5 + 2]
    assert (graph.learning_rate, graph.optimizer_state()["iterations"]) == (2, 2)


def test_asynchronous_steps_keep_their_order_and_their_feeds():
    built, calls, gate = Classifier.build(), [], threading.Event()
    graph, plain, feeds = built.graph(momentum()), built.graph(momentum()), batch()

    def callback(results, error, seconds):
        gate.wait()
        calls.append((results is None, error is None, seconds > 0, len(graph.weights())))

    futures = []
    for seed in range(3):
        feeds["image"][...], feeds["digit"][...] = batch(seed).values()
        futures.append(graph.step_async(feeds, callback=callback))
    failing = graph.step_async({"image": feeds["image"]}, callback=callback)
    gate.set()
    for seed, future in enumerate(futures):
        assert_same(future.result(), plain.step(batch(seed)))
    assert_same(graph.weights(), plain.weights())
    assert "digit" in str(failing.exception())
    assert calls == [(False, True, True, 11)] * 3 + [(True, False, True, 11)]


def test_fit_learns_and_reports(capsys):
    graph, data = Classifier.build().graph(train.Adam(0.02)), batch(size=21)
    history = graph.fit(data, 12, 8, validation=data)
    assert history["validation_loss"][-1] < history["loss"][0] / 3
    assert history["validation_loss"][-1] == pytest.approx(graph.predict(data)["loss"], rel=1e-5)
    assert "36/36" in capsys.readouterr().err
    assert len(graph.fit([batch(0), batch(1)], 2, progress=False)["loss"]) == 2
    with pytest.raises(tc.ArgumentError, match="generator"):
        graph.fit((batch() for _ in range(2)), 2, progress=False)
    with pytest.raises(tc.ShapeError, match="row for each sample"):
        graph.fit(data | {"digit": [0]})


def test_memory_counts_state_and_then_activations():
    graph = Classifier.build().graph(train.Adam())
    weights = sum(array.nbytes for array in graph.weights().values())
    idle = graph.memory_bytes
    graph.step(batch(size=100))
    assert 2.9 * weights < idle < 3.1 * weights < graph.memory_bytes - 100 * 64 * 4


def test_a_failed_step_changes_nothing():
    graph = Classifier.build().graph(momentum())
    before = graph.weights() | graph.optimizer_state()
    with pytest.raises(tc.ArgumentError, match="labels hold 7"):
        graph.step(batch() | {"digit": [7] * 8})
    assert_same(graph.weights() | graph.optimizer_state(), before)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda graph: graph.step(batch()), "no optimizer"),
        (lambda graph: graph.gradient(), "forward first"),
        (lambda graph: graph.forward({"imgae": 0}), "'imgae' is not one of"),
        (lambda graph: graph.predict({}), "image"),
        (lambda graph: (graph.forward(batch()), graph.gradient([nn.Dense(1)])), "0 times"),
        (lambda graph: graph.link(Classifier.build().graph()), "session"),
    ],
)
def test_misuse_is_named(act, message):
    with pytest.raises(tc.Error, match=message):
        act(Classifier.build().graph())


def test_gradient_sees_the_masks_of_forward_even_behind_a_constant():
    x = tc.placeholder("float32", [8, 4], "x")
    y = nn.Dropout(0.5, seed=1)(x, training=True)
    graph = train.TrainingGraph(x, {"y": y}, loss=y * y, constants={"x": np.ones((8, 4))})
    kept = graph.forward()["y"] != 0
    np.testing.assert_array_equal(graph.gradient(["x"])["x"], kept * 8)


@pytest.mark.parametrize("frozen", [(), (0,), (0, 1)])
def test_linked_heads_share_their_trunk(frozen):
    x, session = tc.placeholder("float32", [None, 4], "x"), tc.Session()
    dense, norm, start = nn.Dense(4), nn.BatchNorm(), {"x": normal(8, 4)}
    before = dense(x)
    trunk = norm(before, training=True)
    losses = [tc.reduce_sum(tc.square(nn.Dense(2)(trunk))) for _ in range(2)]
    first, second = (
        train.TrainingGraph(
            x, loss=loss, optimizer=train.SGD(0), session=session, trainable_inputs=start,
            frozen=[dense] * (n in frozen),
        )
        for n, loss in enumerate(losses)
    )  # fmt: skip
    graph, feeds = first.link(second), {x: start["x"]}
    assert [name for name in graph.variables if name.startswith("x")] == ["x"]
    graph.step()
    mean = session.run(before, feeds).mean(0)
    np.testing.assert_allclose(graph.weights()["mean"], 0.1 * mean, 1e-4, 1e-6)
    graph.forward()
    if len(frozen) == 1:
        with pytest.raises(tc.ArgumentError, match="different ways"):
            graph.gradient([trunk])
    else:
        expected = session.run(tc.gradients(losses[0] + losses[1], [trunk])[0], feeds)
        np.testing.assert_allclose(graph.gradient([trunk])[trunk], expected, 1e-4, 1e-5)


def test_update_takes_no_gradient_for_a_frozen_layer():
    built = Classifier.build()
    graph = built.graph(momentum(), frozen=built.model["head"])
    graph.forward(batch())
    graph.gradient()
    with pytest.raises(tc.ArgumentError, match="head/bias"):
        graph.update({"head/bias": np.ones(3)})


def test_a_constant_input_can_be_the_learning_rate():
    rate, w = tc.placeholder("float32", [], "rate"), tc.variable(np.float32(1), "w")
    graph = train.TrainingGraph(rate, loss=w, optimizer=train.SGD(rate), constants={"rate": 0.25})
    graph.step()
    assert (graph.learning_rate, graph.weights()["w"]) == (0.25, 0.75)


def test_fit_reports_the_mean_of_a_loss_that_is_not_reduced():
    x, w = tc.placeholder("float32", [None], "x"), tc.variable(np.float32(1))
    graph = train.TrainingGraph(x, loss=w * x, optimizer=train.SGD(0))
    history = graph.fit({"x": [1, 2, 6]}, 1, 2, validation={"x": [5]}, progress=False)
    assert history == {"loss": [3], "validation_loss": [5]}


def test_an_empty_batch_leaves_the_model_as_it_was():
    graph = Classifier.build().graph(momentum())
    before = graph.weights()
    graph.step(batch(size=0))
    assert_same(graph.weights(), before, 1e-6)


@pytest.mark.parametrize("rate", [-1, np.nan])
def test_a_bad_learning_rate_is_refused(rate):
    with pytest.raises(tc.ArgumentError, match="at least 0"):
        Classifier.build().graph(momentum()).learning_rate = rate


@pytest.mark.parametrize("order", [1, -1])
def test_fit_weights_a_batch_by_its_samples_whichever_feed_comes_first(order):
    x, gains = tc.placeholder("float32", [None, 2], "x"), tc.placeholder("float32", [2], "gains")
    loss = tc.variable(np.float32(1)) * tc.reduce_mean(x * gains)
    graph = train.TrainingGraph([x, gains], loss=loss, optimizer=train.SGD(0))
    batches = [
        dict([("x", values), ("gains", [1, 1])][::order]) for values in ([[0, 0]] * 3, [[4, 4]])
    ]
    history = graph.fit(batches, validation=batches, progress=False)
    assert history == {"loss": [1], "validation_loss": [1]}


@pytest.mark.parametrize(
    "call",
    [
        lambda built, graph, array: graph.step(batch(), array),
        lambda built, graph, array: graph.gradient(output_gradients=array),
        lambda built, graph, array: graph.update(array),
        lambda built, graph, array: built.graph(constants=array),
        lambda built, graph, array: built.graph(trainable_inputs=array),
    ],
)
def test_an_array_in_place_of_a_dict_is_named(call):
    built = Classifier.build()
    graph = built.graph(momentum())
    graph.forward(batch())
    graph.gradient()
    with pytest.raises(tc.ArgumentTypeError, match="must be a dict"):
        call(built, graph, np.ones((8, 3)))
