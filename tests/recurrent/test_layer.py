import importlib.util

import numpy as np
import pytest

import tfconv as tc
from tests.processes import run_python
from tests.training.support import assert_same, normal
from tfconv import nn, train
from tfconv.interop import onnx

X = normal(4, 6, 5)


@pytest.mark.peer
@pytest.mark.parametrize("lengths", [None, [6, 2, 5, 1]])
@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 1, "batch_first": True},
        {"num_layers": 3, "batch_first": False, "bias": False},
        {"num_layers": 2, "batch_first": True, "bidirectional": True},
    ],
)
def test_outputs_and_all_gradients_match_pytorch(session, options, lengths):
    torch = pytest.importorskip("torch")
    rnn, batch_first = torch.nn.utils.rnn, options["batch_first"]
    module = torch.nn.LSTM(5, 19, **options).double()
    state = (options["num_layers"], 1 + module.bidirectional, 4, 19)
    arrays = [
        X if batch_first else X.swapaxes(0, 1),
        normal(*state, seed=1),
        normal(*state, seed=2),
    ]
    x, h, c = theirs = [torch.tensor(np.float64(a), requires_grad=True) for a in arrays]
    packed = rnn.pack_padded_sequence(x, lengths, batch_first, False) if lengths else x
    y, finals = module(packed, (h.flatten(0, 1), c.flatten(0, 1)))
    expected = [rnn.pad_packed_sequence(y, batch_first)[0] if lengths else y, *finals]
    sum((each + 0.5).tanh().sum() for each in expected).backward()

    layer = nn.LSTM.from_pytorch(module.state_dict(), batch_first=batch_first, return_state=True)
    x, h, c = ours = [tc.constant(np.float64(a)) for a in arrays]
    y, finals = layer(x, lengths=lengths, initial_state=(h, c))
    gradients = tc.gradients([tc.tanh(t + 0.5) for t in (y, *finals)], [ours, layer.variables])
    results, (of_inputs, of_weights) = session.run([[y, *finals], gradients])
    for got, wanted in zip(results + of_inputs, expected + [t.grad for t in theirs], strict=True):
        np.testing.assert_allclose(got.reshape(wanted.shape), wanted.detach(), atol=1e-12)
    by_gate, kinds = (
        nn.split_gates(of_weights),
        {"weight_ih": "weights", "weight_hh": "recurrent_weights"},
    )
    for name, parameter in module.named_parameters():
        prefix = f"l{name[name.index('_l') + 2]}_{kinds.get(name[:9], 'bias')}"
        direction = "reverse" if name.endswith("reverse") else "forward"
        parts = [
            by_gate[f"{prefix}/{direction}/{g}"] for g in ("input", "forget", "cell", "output")
        ]
        np.testing.assert_allclose(np.concatenate(parts), parameter.grad, atol=1e-12)


_KERAS = """
import os; os.environ["KERAS_BACKEND"] = "tensorflow"
import keras, numpy as np, tfconv as tc
from tfconv import nn
x, layers = np.random.default_rng(0).normal(size=(2, 6, 5)).astype("float32"), keras.layers
model = keras.Sequential(
    [layers.Bidirectional(layers.LSTM(7, return_sequences=more)) for more in (True, False)]
)
expected = model(x)
layer = nn.LSTM.from_keras(model.get_weights(), bidirectional=True, return_sequences=False)
print("error", np.abs(tc.evaluate(layer(x)) - expected).max())
"""


@pytest.mark.peer
def test_keras_weights_load():
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    assert float(run_python("-c", _KERAS).rpartition("error ")[2].split()[0]) < 1e-5


def graph_of(layer, optimizer):
    x, t = (
        tc.placeholder("float32", [None, None, 5], "x"),
        tc.placeholder("float32", [None, 8], "t"),
    )
    y = layer(x, training=True)
    loss = train.losses.mean_squared_error(y, t)
    return train.TrainingGraph(x, {"y": y}, labels=t, loss=loss, optimizer=optimizer)


def everything():
    return nn.LSTM(
        4, 2, bidirectional=True, return_sequences=False, peepholes=3, dropout=0.1, seed=0
    )


@pytest.mark.parametrize(
    "optimizer", [train.SGD(1, 0.9), train.Adam(0.03), train.AdamW(0.03), train.RMSProp(0.02)]
)
def test_it_trains_with_every_optimizer(optimizer):
    graph, data = (
        graph_of(everything(), optimizer),
        {"x": X, "t": np.tanh(normal(4, 8, seed=1)) / 2},
    )
    before, start = graph.weights(), graph.predict(data)["loss"]
    graph.fit(data, 60, progress=False)
    assert graph.predict(data)["loss"] < start / 5
    unchanged = [name for name, after in graph.weights().items() if (after == before[name]).all()]
    assert unchanged == ["dropouts/0/seed"]


def test_three_calls_are_a_step_and_state_goes_out_and_in_by_gate():
    first, second = (graph_of(everything(), train.Adam(0.1)) for _ in range(2))
    data = {"x": X, "t": normal(4, 8)}
    first.step(data)
    second.set_weights(nn.join_gates(nn.split_gates(first.weights())))
    second.set_optimizer_state(nn.join_gates(nn.split_gates(first.optimizer_state())))
    second.session.step = first.session.step
    first.step(data)
    second.forward(data)
    gradients = nn.split_gates(second.gradient())
    assert "l0_peepholes/reverse/output" in gradients
    assert "l0_peepholes/reverse/cell" not in gradients
    second.update(nn.join_gates(gradients))
    assert_same(first.weights(), second.weights(), 1e-5)
    del gradients["l0_bias/forward/cell"]
    with pytest.raises(tc.ArgumentError, match="l0_bias"):
        nn.join_gates(gradients)


def test_the_last_step_is_each_directions_own():
    options, lengths = {"bidirectional": True, "seed": 0}, np.array([6, 2, 3, 1])
    whole, last = (
        tc.evaluate(nn.LSTM(3, return_sequences=flag, **options)(X, lengths=lengths))
        for flag in (True, False)
    )
    np.testing.assert_array_equal(
        last, np.hstack([whole[range(4), lengths - 1, :3], whole[:, 0, 3:]])
    )


def test_a_stream_can_be_cut_anywhere():
    layer, session = nn.LSTM(9, 2, return_state=True), tc.Session()
    head, state = session.run(layer(X[:, :2]))
    tail, _ = session.run(layer(X[:, 2:], initial_state=state))
    np.testing.assert_allclose(np.hstack([head, tail]), session.run(layer(X)[0]), atol=1e-6)
    with pytest.raises(tc.ShapeError, match="initial state"):
        layer(X, initial_state=[each[:1] for each in state])


def test_it_saves_as_a_layer(tmp_path):
    layer, session = everything(), tc.Session()
    session.run(train.SGD(1).minimize(layer(X)))
    nn.save(layer, tmp_path / "lstm", session)
    np.testing.assert_array_equal(tc.evaluate(nn.load(tmp_path / "lstm")(X)), session.run(layer(X)))


def saved(path, layer, session):
    x, lengths = (
        tc.placeholder("float32", [None, None, 5], "x"),
        tc.placeholder("int64", [None], "n"),
    )
    y, (h, c) = layer(x, lengths=lengths)
    session.write({v: normal(*v.shape) / 2 for v in layer.variables.values()})
    onnx.save(path, [x, lengths], [y, h, c], session)
    feeds = {"x": X if layer.batch_first else X.swapaxes(0, 1), "n": np.array([6, 3, 0, 1])}
    return feeds, session.run([y, h, c], {x: feeds["x"], lengths: feeds["n"]})


@pytest.mark.parametrize("runtime", ["tfconv", pytest.param("onnxruntime", marks=pytest.mark.peer)])
@pytest.mark.parametrize(
    "options", [{"bidirectional": True, "peepholes": 3}, {"batch_first": False, "bias": False}]
)
def test_onnx_export(tmp_path, options, runtime):
    path = tmp_path / "lstm.onnx"
    feeds, expected = saved(path, nn.LSTM(7, 2, return_state=True, **options), tc.Session())
    if runtime == "tfconv":
        model = onnx.load(path, trainable=True)
        results = tc.evaluate(
            list(model.outputs.values()), {model.inputs[k]: v for k, v in feeds.items()}
        )
        assert len(model.variables) == (8 if "peepholes" in options else 4)
    else:
        results = pytest.importorskip(runtime).InferenceSession(path).run(None, feeds)
    for pair in zip(results, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-5)


def test_onnx_has_no_fourth_peephole(tmp_path):
    with pytest.raises(onnx.UnsupportedError, match="peephole"):
        saved(tmp_path / "lstm.onnx", nn.LSTM(2, return_state=True, peepholes=True), tc.Session())


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "exporter",
    [
        {"dynamo": False},
        {"dynamo": False, "do_constant_folding": False},
        {"dynamo": True},
        {"dynamo": True, "optimize": False},
    ],
)
def test_what_pytorch_exports_loads_and_trains(tmp_path, exporter):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.LSTM(5, 48, 2, batch_first=True, bidirectional=True), torch.tensor(X)
    torch.onnx.export(module.eval(), (x,), tmp_path / "lstm.onnx", **exporter)
    model, session = onnx.load(tmp_path / "lstm.onnx", trainable=True), tc.Session()
    (source,), (y, *_) = model.inputs.values(), model.outputs.values()
    step, optimizer = train.SGD(0.01).minimize(y * y), torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(3):
        expected = module(x)[0]
        np.testing.assert_allclose(
            session.run([y, step], {source: X})[0], expected.detach(), atol=1e-5
        )
        optimizer.zero_grad()
        expected.square().sum().backward()
        optimizer.step()


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
def test_an_export_with_dynamic_axes_keeps_its_features(tmp_path):
    torch = pytest.importorskip("torch")
    module, path = torch.nn.LSTM(5, 3, batch_first=True, bidirectional=True), tmp_path / "lstm.onnx"
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
    torch.onnx.export(module, (torch.tensor(X),), path, dynamo=False, **axes)
    assert next(iter(onnx.load(path).outputs.values())).shape == (None, None, 6)


def test_only_an_lstms_arrays_are_split():
    others = {"l1_weights": np.ones((3, 3, 8, 16)), "l1_bias": np.ones(16)}
    assert nn.split_gates(others).keys() == others.keys()


def test_two_directions_do_not_pass_for_two_layers():
    with pytest.raises(tc.ShapeError, match="bidirectional"):
        nn.LSTM.from_keras([np.ones((5, 12)), np.ones((3, 12))] * 2)
