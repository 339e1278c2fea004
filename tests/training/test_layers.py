import functools
import pickle
from pathlib import Path

import numpy as np
import pytest

import tfconv as tc
from tests.training.support import Classifier, assert_same, normal
from tfconv import nn, train

X, W, B = normal(2, 7, 6, 4), normal(3, 2, 4, 6, seed=1), normal(6, seed=2)
LAYOUTS = {"HWIO": (0, 1, 2, 3), "OHWI": (3, 0, 1, 2), "OIHW": (3, 2, 0, 1)}
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("options", "w"),
    [
        ({"strides": 2, "padding": "SAME"}, W),
        ({"groups": 2}, W[:, :, :2]),
        ({"channel_multiplier": 2}, normal(3, 3, 1, 8)),
        ({"fully_connected": True}, normal(7, 6, 4, 5)),
    ],
)
def test_convolution_and_its_gradients_in_each_layout(session, layout, options, w):
    bias, axes = normal(w.shape[-1]), LAYOUTS[layout]
    layer = nn.Convolution(weights=w.transpose(axes), bias=bias, layout=layout, **options)
    plain = {key: options[key] for key in options.keys() & {"strides", "padding"}}
    y = session.run(layer(X))
    close(y, session.run(tc.conv(X, w, **plain)) + bias)
    data, weights, of_bias = session.run(layer.gradients(X, y))
    close(data, session.run(tc.conv_backprop_input(X.shape, w, y, **plain)))
    close(weights, session.run(tc.conv_backprop_filter(X, w.shape, y, **plain)).transpose(axes))
    close(of_bias, y.sum((0, 1, 2)))
    np.testing.assert_array_equal(layer.export(session)[0], w.transpose(axes))


@pytest.mark.parametrize(("wanted", "computed"), [("data", "input"), ("weights", "filter")])
def test_only_what_is_asked_is_computed(wanted, computed):
    gradients = nn.Convolution(6, 3).gradients(X, normal(2, 5, 4, 6), wanted)
    text = tc.Session().explain([each for each in gradients if each is not None])
    assert [kind for kind in ("forward", "input", "filter") if f"({kind}" in text] == [computed]


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_is_the_adjoint(session, groups):
    w = W[:, :, : 4 // groups]
    x = tc.placeholder("float32", [None, None, None, 6])
    layer = nn.Convolution(weights=w, bias=False, transposed=True, groups=groups, strides=2)
    dy = normal(2, 3, 3, 6)
    expected = tc.conv_backprop_input((2, 7, 6, 4), w, dy, strides=2)
    close(session.run(layer(x), {x: dy}), session.run(expected))


def test_metals_transpose_is_a_flip_away(session):
    ohwi, spread = normal(5, 3, 3, 4), np.zeros((2, 13, 11, 4), "float32")
    spread[:, ::2, ::2] = X
    flipped = ohwi[:, ::-1, ::-1].transpose(1, 2, 0, 3)
    layer = nn.Convolution(weights=flipped, bias=False, transposed=True, strides=2)
    expected = tc.conv2D(spread, ohwi.transpose(1, 2, 3, 0), padding="FULL")
    close(session.run(layer(X)), session.run(expected))


@pytest.mark.parametrize(
    ("storage", "dtype", "error"),
    [("float16", "float16", 2e-3), ("uint8", "uint8", 0.012), ("uint8 table", "uint8", 0.012)],
)
def test_narrow_storage(session, storage, dtype, error):
    layer = nn.Convolution(weights=W, bias=B, storage=storage)
    y, (weights, _) = session.run(layer(X)), layer.export(session)
    assert layer.variables["weights"].dtype == dtype
    assert 0 < np.abs(weights - W).max() < error
    close(y, session.run(tc.conv2D(X, weights)) + B)
    gradient = session.run(layer.gradients(X, y).weights)
    close(gradient, session.run(tc.conv_backprop_filter(X, W.shape, y)))
    assert gradient.dtype == np.float32


def test_quantized_weights_as_given(session):
    codes = np.array([0, 51, 255, 255, 0, 102], "uint8").reshape(2, 1, 1, 3)
    for options, expected in [
        ({"ranges": [[-1, 4], [0, 10]]}, [[-1, 0, 4], [10, 0, 4]]),
        ({"table": np.arange(256) ** 2}, codes.reshape(2, 3).astype(int) ** 2),
    ]:
        layer = nn.Convolution(weights=nn.Quantized(codes, **options), layout="OHWI")
        close(session.run(layer(np.eye(3, dtype="float32")[:, None, None])).squeeze().T, expected)


def test_weights_are_copied_and_reloaded_under_a_compiled_function(session):
    source, x = W.copy(), tc.placeholder("float32", X.shape)
    layer = nn.Convolution(weights=lambda: source, bias=False)
    source *= 2
    function, once = session.compile(layer(x), [x]), session.run(tc.conv2D(X, W))
    close(function(X), once)
    layer.reload(session)
    close(function(X), 2 * once)
    layer.reload(session, -W)
    with pytest.raises(tc.ShapeError, match="weights"):
        layer.reload(session, W[:2])
    close(function(X), -once)


def test_seeds_decide_the_weights_and_sublayers_differ():
    def weights(seed):
        model = nn.Sequential([nn.Dense(4, bias=False), nn.Dense(4, bias=False)], seed=seed)
        model(X)
        return tc.Session().run(model.variables)

    assert_same(weights(1), weights(1))
    drawn = [array.tobytes() for seed in (1, 2, None, None) for array in weights(seed).values()]
    assert len(set(drawn)) == 8


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [("glorot_uniform", 2 / 9 / 96), ("he_normal", 2 / 9 / 32), ("lecun_uniform", 1 / 9 / 32)],
)
def test_initializers_have_their_variance(initializer, variance):
    layer = nn.Convolution(64, 3, initializer=initializer, seed=0)
    layer(np.ones((1, 3, 3, 32), "float32"))
    assert layer.export(tc.Session())[0].var() == pytest.approx(variance, rel=0.05)


def test_a_subclass_names_its_variables_by_path():
    class Residual(nn.Layer):
        def __init__(self):
            self.branches = [nn.Dense(4), nn.Dense(4, bias=False)]

        def forward(self, x, training):
            return self.variable("gain", np.float32(1)) * x + sum(b(x) for b in self.branches)

    model = nn.Sequential([Residual()], name="net")
    model(X)
    paths = ["gain", "branches/0/weights", "branches/0/bias", "branches/1/weights"]
    assert list(model.variables) == [f"net/0/{path}" for path in paths]
    assert all(path == variable.name for path, variable in model.variables.items())


def test_only_a_step_moves_the_statistics_and_each_use_counts(session):
    layer = nn.BatchNorm(0.75, 0.0)
    y = layer(X + 5, training=True)
    close(session.run(y).std((0, 1, 2)), 1)
    assert not session.run(layer.variables["mean"]).any()
    loss = y + layer(3 * X, training=True)
    session.run(train.AdamW(0, l2=1).minimize(loss, layer))
    mean, variance = X.mean((0, 1, 2)), X.var((0, 1, 2))
    mean, variance = 0.1875 * (mean + 5) + 0.75 * mean, 0.5625 + (0.1875 + 2.25) * variance
    close(session.run(layer(X)), (X - mean) / np.sqrt(variance))


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_batch_norm_has_the_gradient_of_the_op(session, data_format):
    x, dy = tc.constant(X + 3), normal(*X.shape, seed=5)
    ys = [
        nn.BatchNorm(data_format=data_format)(x, training=True),
        tc.batch_norm(x, training=True, data_format=data_format),
    ]
    close(*session.run([tc.gradients(y, x, dy) for y in ys]))


def test_each_use_of_a_dropout_has_its_own_masks_on_every_engine():
    layer, ones = nn.Dropout(0.5, seed=3), np.ones(999, "float32")
    masks = [layer(ones, training=True), layer(ones, training=True), layer(ones)]
    first, second, plain = found = tc.Session().run(masks)
    np.testing.assert_array_equal(found, tc.Session("numpy").run(masks))
    assert 0.4 < np.mean(first != second) < 0.6
    assert (plain == 1).all()


def test_a_saved_layer_loads_with_or_without_its_weights(tmp_path):
    shared, pool = nn.Dense(6, "gelu"), functools.partial(tc.max_pool, ksize=2)
    first = nn.Convolution(weights=W, bias=B, storage="uint8 table", padding=tc.Padding.SAME)
    model = nn.Sequential(
        [first, nn.BatchNorm(), pool, shared, shared, nn.Dropout(0.1), nn.flatten]
    )
    session = tc.Session()
    session.run(train.SGD(0.01).minimize(model(X, training=True)))
    for weights in (True, False):
        nn.save(model, tmp_path / "layer", session, weights=weights)
        loaded = nn.load(tmp_path / "layer")
        assert loaded.variables.keys() == model.variables.keys()
        assert np.array_equal(tc.Session().run(loaded(X)), session.run(model(X))) == weights
    loaded[0].reload(session, W, B)
    np.testing.assert_array_equal(loaded[0].export(session)[0], first.export(session)[0])


def test_a_layer_of_format_1_loads():
    layer = nn.load(Path(__file__).with_name("layer-1.safetensors"))
    assert tc.Session().run(layer(np.ones((1, 2, 1), "float32"))).tolist() == [[8, 0]]


def test_layers_pickle_with_their_graphs():
    built = Classifier.build()
    copy = pickle.loads(pickle.dumps(built))
    assert_same(*(each.graph().predict(each.feeds()) for each in (built, copy)))
    assert set(copy.model.variables.values()) == set(copy.graph().variables.values())


def twice(layer, *inputs):
    return [layer(x) for x in inputs]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: twice(nn.Convolution(4, 1), X[..., :2], X), "its first input"),
        (lambda: nn.Convolution(6, 1, groups=4)(X), "4 groups"),
        (lambda: nn.Convolution(weights=W, layout="OIHW")(X), "layout"),
        (lambda: nn.Convolution(weights=W, bias=B[:2])(X), "bias"),
        (lambda: nn.Convolution(4), "kernel_size"),
        (lambda: nn.Convolution(4, 1, transposed="no"), "transposed"),
        (lambda: nn.Convolution(4, 1, storage=8), "storage"),
        (lambda: nn.Convolution(4, fully_connected=True, padding=(0, 1))(X), "padded"),
        (lambda: nn.Convolution(4, fully_connected=True, padding="SAME")(X), "padded"),
        (lambda: nn.LSTM(4, bidirectional="no"), "bidirectional"),
        (lambda: nn.Convolution(weights=W * np.inf, storage="uint8"), "quantised"),
        (lambda: nn.Dense(2)(tc.placeholder("float32", [3, None])), "must be known"),
        (lambda: nn.Dense(0), "features"),
        (lambda: nn.Dense(2, "rleu"), "activation"),
        (lambda: nn.Sequential([nn.Dense]), "neither"),
        (lambda: nn.save(nn.Sequential([lambda x: x]), "unused", weights=False), "no code"),
        (lambda: nn.save(nn.Dense(2), "unused"), "session"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises(tc.Error, match=message):
        make()


def test_jit_takes_a_layer(session):
    layer = nn.Sequential([nn.Convolution(3, 2), nn.Dense(2)])
    close(tc.jit(layer)(X), session.run(layer(X)))


def test_a_failed_first_call_sizes_nothing():
    model = nn.Sequential([nn.Dense(2), lambda y: y + np.ones((7, 6, 2), "float32")])
    with pytest.raises(tc.ShapeError):
        model(normal(3, 5))
    assert model(X).shape == (2, 7, 6, 2)


def test_a_transposed_layer_takes_any_size_that_its_stride_allows(session):
    layer = nn.Convolution(2, 3, strides=2, transposed=True, padding="SAME")
    y = layer(X, output_shape=[2, 13, 12, 2])
    assert y.shape == (2, 13, 12, 2)
    assert session.run(layer.gradients(X, y).data).shape == X.shape


@pytest.mark.parametrize("padding", ["Valid", 0, (0, 0), np.zeros((2, 2), int)], ids=str)
def test_a_fully_connected_layer_takes_any_spelling_of_no_padding(padding):
    assert nn.Convolution(3, fully_connected=True, padding=padding)(X).shape == (2, 1, 1, 3)


def test_two_variables_cannot_have_one_path():
    inner = nn.Sequential([nn.Dense(4, name="b")], name="a")
    with pytest.raises(tc.ArgumentError, match="a/b/weights"):
        nn.Sequential([inner, nn.Dense(4, name="a/b")])(X)


@pytest.mark.parametrize("arrange", [lambda y: (None, y), lambda y: (3, y), lambda y: ()])
def test_a_layer_may_return_more_than_tensors(arrange):
    class Arranging(nn.Layer):
        def forward(self, x, training):
            return arrange(x * self.variable("gain", np.float32(1)))

    layer = Arranging()
    assert isinstance(layer(X), tuple)
    assert layer.is_built


def test_a_bad_option_is_not_blamed_on_imported_weights():
    with pytest.raises(tc.ArgumentError, match=r"^LSTM: dropout"):
        nn.LSTM.from_keras([np.ones((2, 8))] * 2, dropout=2)
