import numpy as np
import pytest

import tfconv as tc
from tests.training.support import normal
from tfconv import train
from tfconv.train import losses

X, START = normal(9, 5, dtype="float64"), normal(5, 4, seed=1, dtype="float64")
CLASSES = np.arange(9) % 4
ONE_HOT, WEIGHTS = np.eye(4)[CLASSES], np.linspace(0, 2, 9)
# Each loss of ours on logits, and PyTorch's for each element or each sample.
PAIRS = {
    "mean_absolute_error": ({}, lambda f, y, t: f.l1_loss(y, t, reduction="none")),
    "mean_squared_error": ({}, lambda f, y, t: f.mse_loss(y, t, reduction="none")),
    "softmax_cross_entropy": (
        {"label_smoothing": 0.2},
        lambda f, y, t: f.cross_entropy(y, t, reduction="none", label_smoothing=0.2),
    ),
    "sigmoid_cross_entropy": (
        {"label_smoothing": 0.2},
        lambda f, y, t: f.binary_cross_entropy_with_logits(y, t * 0.8 + 0.1, reduction="none"),
    ),
    "categorical_cross_entropy": ({}, lambda f, y, t: f.cross_entropy(y, t, reduction="none")),
    "hinge": ({}, lambda f, y, t: f.margin_ranking_loss(y, 0 * y, 2 * t - 1, 1, reduction="none")),
    "huber": ({"delta": 0.7}, lambda f, y, t: f.huber_loss(y, t, "none", 0.7)),
    "cosine_distance": ({}, lambda f, y, t: 1 - f.cosine_similarity(y, t)),
    "log_loss": (
        {"epsilon": 0},
        lambda f, y, t: f.binary_cross_entropy(y.sigmoid(), t, reduction="none"),
    ),
}
PREPARED = {
    "categorical_cross_entropy": tc.softmax,
    "cosine_distance": lambda y: y * tc.rsqrt(tc.reduce_sum(y * y, 1, keepdims=True)),
    "log_loss": tc.sigmoid,
}


@pytest.mark.peer
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", PAIRS)
def test_twenty_steps_agree_with_pytorch(name, reduction):
    torch = pytest.importorskip("torch")
    (options, theirs), w, session = PAIRS[name], tc.variable(START), tc.Session()
    y = PREPARED.get(name, tc.identity)(X @ w)
    loss = getattr(losses, name)(y, ONE_HOT, weights=WEIGHTS, reduction=reduction, **options)
    step = session.compile([loss, train.SGD(0.02).minimize(loss)])
    x, v, t, weights = map(torch.tensor, (X, START, ONE_HOT, WEIGHTS))
    for _ in range(20):
        cells = theirs(torch.nn.functional, x @ v.requires_grad_(), t)
        expected = getattr(cells * weights.reshape(-1, *[1] * (cells.ndim - 1)), reduction)()
        assert step()[0] == pytest.approx(expected.item(), rel=1e-10)
        v = (v - 0.02 * torch.autograd.grad(expected, v)[0]).detach()
    np.testing.assert_allclose(session.run(w), v, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean_absolute_error", [0.75, 0.5]),
        ("mean_squared_error", [0.5625, 0.25]),
        ("softmax_cross_entropy", np.log1p(np.exp(0.25))),
        ("sigmoid_cross_entropy", np.log1p(np.exp([-0.25, 0.5]))),
        ("categorical_cross_entropy", np.log(4)),
        ("hinge", [0.75, 1.5]),
        ("huber", [0.28125, 0.125]),
        ("cosine_distance", 0.75),
        ("log_loss", np.log([4, 2])),
    ],
)
def test_known_values(session, name, expected):
    cells = getattr(losses, name)([[0.25, 0.5]], [[1, 0]], reduction="none")
    np.testing.assert_allclose(session.run(cells), [expected], 1e-6)


@pytest.mark.parametrize("axis", [1, 2])
def test_class_numbers_and_weights_on_any_axis(session, axis):
    logits, classes = normal(2, 3, 3), np.array([[0, 2, 1], [1, 1, 0]])
    y = tc.placeholder("float32", [None] * 3)
    expected = -np.take_along_axis(
        logits - np.log(np.exp(logits).sum(axis, keepdims=True)),
        np.expand_dims(classes, axis),
        axis,
    ).squeeze(axis)
    by_class = np.expand_dims([1, 10, 100], (0, 3 - axis))
    for weights, factors in [
        (2, 2),
        ([1, 3], [[1], [3]]),
        (classes, classes),
        (by_class, 10**classes),
    ]:
        cells = losses.softmax_cross_entropy(
            y, classes, axis=axis, weights=weights, reduction="none"
        )
        np.testing.assert_allclose(session.run(cells, {y: logits}), expected * factors, 1e-5)


def test_extreme_predictions_give_finite_losses_and_true_gradients(session):
    y = tc.constant(np.float32([[0, 1e4, -1e4, -np.inf]]))
    for loss, value, gradient in [
        (losses.softmax_cross_entropy(y, [0]), 1e4, [-1, 1, 0, 0]),
        (
            losses.sigmoid_cross_entropy(y[:, :3], [[1, 0, 0]], reduction="sum"),
            1e4,
            [-0.5, 1, 0, 0],
        ),
    ]:
        assert session.run(loss) == pytest.approx(value, abs=1)
        np.testing.assert_allclose(session.run(tc.gradients(loss, y)), [gradient], atol=1e-6)
    p = tc.constant([[1.0, 0.0]])
    gradient = tc.gradients(losses.categorical_cross_entropy(p, [0]), p)
    np.testing.assert_array_equal(session.run(gradient), [[-1, 0]])


def test_half_precision_is_summed_in_single(session):
    loss = losses.mean_squared_error(np.full(9, 300, "float16"), np.zeros(9), reduction="sum")
    assert session.run(loss) == 810_000


def test_hinge_takes_both_conventions_for_labels(session):
    assert session.run(losses.hinge([0.5, 0.5], [0, -1], reduction="none")).tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        (losses.mean_squared_error, np.ones(3), "labels has shape"),
        (losses.mean_squared_error, np.ones((1, 2)), r"must be \[3, 2\]"),
        (losses.softmax_cross_entropy, np.array([0, 1, 2]), "labels hold 2"),
        (losses.softmax_cross_entropy, np.array([0, -1, 1]), "labels hold -1"),
        (losses.softmax_cross_entropy, np.array([[0], [1], [1]]), "labels has shape"),
    ],
)
def test_labels_that_do_not_fit_are_refused_even_when_fed(session, loss, labels, message):
    y = tc.placeholder("float32", [None, None])
    t = tc.placeholder(labels.dtype, [None] * labels.ndim)
    with pytest.raises(tc.Error, match=message):
        session.run(loss(y, t), {y: np.ones((3, 2)), t: labels})
