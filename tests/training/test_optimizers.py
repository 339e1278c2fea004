import functools

import attrs
import numpy as np
import pytest

import tfconv as tc
from tests.training.support import normal
from tfconv import train

STEPS = 20
START = [normal(5, 3, dtype="float64"), normal(3, seed=1, dtype="float64")]
X, T = normal(7, 5, seed=2, dtype="float64"), normal(7, 3, seed=3, dtype="float64")


def descend(optimizer):
    w, b = variables = [tc.variable(each) for each in START]
    session = tc.Session()
    step = session.compile(optimizer.minimize(tc.square(tc.tanh(X @ w + b) - T)))
    for _ in range(STEPS):
        step()
    return session.run(variables)


def one_step(optimizer, *gradients, start=1.0):
    variables = [tc.variable(np.full(np.shape(each), start)) for each in gradients]
    session = tc.Session()
    session.run(optimizer.apply(dict(zip(variables, gradients, strict=True))))
    return np.hstack(session.run(variables))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (train.SGD(0.05), "SGD", {}),
        (train.SGD(0.05, 0.9), "SGD", {"momentum": 0.9}),
        (train.SGD(0.05, 0.9, True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (train.SGD(0.05, 0.5, l2=0.1), "SGD", {"momentum": 0.5, "weight_decay": 0.1}),
        (train.SGD(0.05, clip_value=0.3), "SGD", {}),
        (train.SGD(0.05, clip_norm=0.7), "SGD", {}),
        (train.SGD(0.05, clip_global_norm=0.7), "SGD", {}),
        # PyTorch places Adam's epsilon differently.
        (train.Adam(0.05, epsilon=0), "Adam", {"eps": 0}),
        (
            train.Adam(0.05, 0.8, 0.7, 0, True),
            "Adam",
            {"eps": 0, "betas": (0.8, 0.7), "amsgrad": True},
        ),
        (train.AdamW(0.05, epsilon=0, weight_decay=0.3), "AdamW", {"eps": 0, "weight_decay": 0.3}),
        (train.RMSProp(0.05, epsilon=0.01), "RMSprop", {"eps": 0.01}),
        (
            train.RMSProp(0.05, momentum=0.5, centered=True),
            "RMSprop",
            {"momentum": 0.5, "centered": True},
        ),
    ],
)
def test_twenty_steps_agree_with_pytorch(ours, theirs, options):
    torch = pytest.importorskip("torch")
    w, b = variables = [torch.tensor(each, requires_grad=True) for each in START]
    optimizer = getattr(torch.optim, theirs)(variables, lr=0.05, **options)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (torch.tanh(torch.tensor(X) @ w + b) - torch.tensor(T)).square().sum().backward()
        if ours.clip_value:
            torch.nn.utils.clip_grad_value_(variables, ours.clip_value[1])
        if limit := ours.clip_norm or ours.clip_global_norm:
            for group in ([w], [b]) if ours.clip_norm else [variables]:
                torch.nn.utils.clip_grad_norm_(group, limit)
        optimizer.step()
    tolerance = 1e-5 if ours.clip_norm or ours.clip_global_norm else 1e-10  # it adds 1e-6 to norms
    for got, expected in zip(descend(ours), variables, strict=True):
        np.testing.assert_allclose(got, expected.detach(), atol=tolerance)


def test_adam_places_epsilon_as_tensorflow_does():
    assert one_step(train.Adam(0.1, epsilon=0.01), 2.0) == pytest.approx(0.913653, abs=1e-6)


def test_the_haskell_regression():
    x = np.random.default_rng(0).random(100, "float32")
    w, b = tc.variable(np.float32(0)), tc.variable(np.float32(0))
    session = tc.Session()
    step = session.compile(train.SGD(0.001).minimize(tc.square(w * x + b - (3 * x + 8))))
    for _ in range(1000):
        step()
    assert session.run([w, b]) == pytest.approx([3, 8], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clip_value": (-1, 3.5), "rescale": 2, "l1": 0.5, "l2": 0.25}, [5, 6, -3]),
        ({"clip_norm": 2.5}, [1.5, 2, -2.5]),
        ({"clip_global_norm": 6.5}, [1.5, 2, -6]),
        ({"clip_global_norm": 1, "global_norm": 4}, [0.75, 1, -3]),
        ({"clip_global_norm": 100}, [3, 4, -12]),
        *(({key: np.inf}, [3, 4, -12]) for key in ("clip_value", "clip_norm", "clip_global_norm")),
    ],
)
def test_it_clips_then_rescales_then_regularises(options, expected):
    moved = -2 - one_step(train.SGD(1, **options), [3.0, 4.0], [-12.0], start=-2.0)
    np.testing.assert_allclose(moved, expected)


def test_norms_neither_overflow_nor_divide_by_zero():
    w, session = tc.variable(np.zeros(2, "float32")), tc.Session()
    for gradient in ([0, 0], [3e30, 4e30]):
        session.run(train.SGD(1, clip_norm=5).apply({w: gradient}))
    np.testing.assert_allclose(session.run(w), [-3, -4], 1e-6)


def test_the_rate_and_the_clipping_change_under_a_compiled_step():
    w, optimizer, session = tc.variable(0.0), train.SGD(1, clip_value=1), tc.Session()
    step = session.compile(optimizer.minimize(-10 * w))
    step()
    session.write({optimizer.learning_rate: 0.5, optimizer.clipping: False})
    step()
    assert session.run([w, optimizer.iterations]) == [6, 2]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        optimizer.learning_rate = 0.1


def test_a_rate_can_be_fed_or_scheduled():
    w, rate, session = tc.variable(0.0), tc.placeholder("float32", []), tc.Session()
    session.run(train.SGD(rate).minimize(-w), {rate: 3})
    scheduled = train.SGD(lambda steps: tc.where(steps < 1, 10.0, 100.0)).minimize(-w)
    session.run(scheduled)
    session.run(scheduled)
    assert session.run(w) == 113


def test_decay_spares_what_no_gradient_reaches():
    trained, stopped, unlisted = (tc.variable(1.0) for _ in range(3))
    fixed, session = tc.variable(1.0, trainable=False), tc.Session()
    loss = trained * tc.stop_gradient(stopped) * fixed * unlisted
    session.run(train.AdamW(0.1, l2=1).minimize(loss, [trained, stopped, fixed]))
    assert session.run(trained) < 1
    assert session.run([stopped, fixed, unlisted]) == [1, 1, 1]


def test_half_precision_variables_have_single_precision_state():
    w, optimizer, session = tc.variable(np.ones(3, "float16")), train.Adam(0.25), tc.Session()
    session.run(optimizer.apply({w: np.array([1e-4, 0, 3e4])}))
    np.testing.assert_allclose(session.run(w), [0.75, 1, 0.75], atol=2e-3)
    assert optimizer.slots(w)["mean_square"].dtype == np.float32


def test_an_update_is_one_pass_in_place():
    w, g = tc.variable(np.ones(50_000, "float32")), tc.placeholder("float32", [50_000])
    step = train.AdamW(amsgrad=True, clip_value=1, l1=0.1, l2=0.1, rescale=2).apply({w: g})
    lines = tc.Session().explain(step, {g: np.ones(50_000)}).splitlines()
    (line,) = [line for line in lines if "[50000]" in line]
    assert "update in place" in line


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(train.SGD, -1), "learning_rate"),
        (functools.partial(train.SGD, momentum=1), "momentum"),
        (functools.partial(train.SGD, nesterov="no"), "nesterov"),
        (functools.partial(train.Adam, amsgrad="no"), "amsgrad"),
        (functools.partial(train.RMSProp, centered="no"), "centered"),
        (functools.partial(train.Adam, clip_value=1, clip_norm=1), "only one"),
        (functools.partial(train.Adam, clip_value=(1, 0)), "rising"),
        (functools.partial(train.Adam, global_norm=1), "clip_global_norm"),
        (lambda: train.SGD().minimize(tc.constant(1.0)), "nothing to train"),
        (lambda: train.SGD().apply({tc.variable([1.0, 2.0]): [1.0]}), r"shape \[1\]"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(tc.Error, match=message):
        make()
