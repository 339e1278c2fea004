import numpy as np
import pytest

import tfconv as tc
from tests.ops.support import check_values, normal

X = normal(3, 4, 5)
MODES = ["constant", "reflect", "symmetric", "edge", "wrap"]


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1],
        np.s_[-1, 2, 0],
        np.s_[...],
        np.s_[1:, ::-1],
        np.s_[..., 4:0:-2],
        np.s_[None, :, 1, None, -99:99:3],
        np.s_[2:1],
        np.s_[:, -9::-1],
    ],
    ids=str,
)
def test_indexing(session, key):
    check_values(session, lambda x: x[key], [X], X[key])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tc.reshape(x, [tc.shape(x)[0], -1]), X.reshape(3, 20)),
        (lambda x: x[: tc.shape(x)[0] - 1, tc.shape(x)[2] // 2], X[:2, 2]),
        (tc.transpose, X.T),
        (tc.identity, X),
        (lambda x: tc.transpose(x, [1, -1, 0]), X.transpose(1, 2, 0)),
        (lambda x: tc.expand_dims(x, [-1, 1]), X[:, None, ..., None]),
        (lambda x: tc.expand_dims(x, np.array(1)), X[:, None]),
        (lambda x: tc.squeeze(x[:, :1], 1), X[:, 0]),
        (lambda x: tc.concat([x, X[:, :1], x], -2), np.concatenate([X, X[:, :1], X], 1)),
        (lambda x: tc.stack([x, -x], -1), np.stack([X, -X], -1)),
        (lambda x: tc.split(x, 2, 1)[1], X[:, 2:]),
        (lambda x: tc.split(x, [1, -1, 1], 2)[1], X[..., 1:4]),
        (lambda x: tc.gather(x, [[0, -1], [2, 2]], 1), X[:, [[0, -1], [2, 2]]]),
        (lambda x: tc.broadcast_to(x[0, :, :1], tc.shape(x)), X[:1, :, :1] + 0 * X),
        (tc.zeros_like, 0 * X),
        (lambda x: tc.ones_like(x, "int8"), np.ones(X.shape, "int8")),
        (
            lambda x: tc.pad(x, [(0, 0), (-1, 2), (tc.shape(x)[0], -2)], constant_values=7),
            np.pad(X[:, 1:, :-2], [(0, 0), (0, 2), (3, 0)], constant_values=7),
        ),
    ],
)
def test_rearranging(session, function, expected):
    check_values(session, function, [X], expected)


@pytest.mark.parametrize("mode", MODES)
def test_pads_may_exceed_the_extent(session, mode):
    x, pads = normal(1, 2, 3), [(2, 1), (0, 5), (8, 7)]
    check_values(session, lambda t: tc.pad(t, pads, mode.upper()), [x], np.pad(x, pads, mode))


@pytest.mark.parametrize("mode", MODES)
def test_pads_may_be_fed(session, mode):
    pads = tc.placeholder("int32", [3, 2])
    padded = session.compile(tc.pad(X, pads, mode), [pads])
    for value in ([[0, 1], [2, 0], [1, 1]], [[3, 0], [0, 0], [0, 2]]):
        np.testing.assert_array_equal(padded(value), np.pad(X, value, mode))


def test_shape_arithmetic_keeps_what_is_known():
    sizes = tc.shape(tc.placeholder("float32", [None, 4, 6]))
    halved = tc.cast(tc.floor(tc.cast(sizes[1:], "float32") * 0.5), "int64")
    target = tc.concat([sizes[:1], tc.where(tc.equal(halved, 2), 9, halved)])
    assert tc.broadcast_to(0.0, target).shape == (None, 9, 3)


def test_shape_arithmetic_resolves_at_each_binding(session):
    x = tc.placeholder("float64", [None, None])
    sizes = tc.shape(x)
    pads = tc.transpose(tc.reshape(tc.concat([sizes % 2, sizes // 2]), [2, -1])[::-1])
    run = session.compile([tc.pad(x, pads), pads, tc.reduce_sum(sizes)], [x])
    for rows, columns in [(3, 4), (2, 5)]:
        padded, fetched, total = run(np.ones((rows, columns)))
        expected = [[rows // 2, rows % 2], [columns // 2, columns % 2]]
        assert fetched.tolist() == expected
        assert total.tolist() == rows + columns
        np.testing.assert_array_equal(padded, np.pad(np.ones((rows, columns)), expected))


def test_a_tensor_unpacks_along_a_known_axis(session):
    batch, length = tc.shape(np.ones((2, 7)))
    assert session.run(batch * length) == 14


def test_fed_indices_are_checked(session):
    indices = tc.placeholder("int64", [None])
    with pytest.raises(tc.ShapeError, match="index -4 is out of range for axis 0, which has 3"):
        session.run(tc.gather(X, indices), {indices: [0, -4]})


@pytest.mark.parametrize("splits", [2, [2, 2], [-1, 7], [tc.constant(-2), 7]])
def test_an_uneven_split_is_caught_at_binding(session, splits):
    x = tc.placeholder("float32", [None])
    with pytest.raises(tc.ShapeError, match="5 cells"):
        session.run(tc.split(x, splits), {x: np.ones(5)})


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: tc.reshape(x, [4, -1]), tc.ShapeError, "6 cells"),
        (lambda x: tc.reshape(x, [-1, -1]), tc.ShapeError, "one -1"),
        (lambda x: tc.reshape(x, [None, 3]), tc.ArgumentTypeError, "tc.shape"),
        (lambda x: tc.reshape(x, [x[0, 0], 3]), tc.DTypeError, "must be integers"),
        (lambda x: tc.transpose(x, [0]), tc.ShapeError, "every axis"),
        (lambda x: tc.squeeze(x, 0), tc.ShapeError, "extent 1"),
        (lambda x: tc.concat([x, x[:, 1:]]), tc.ShapeError, "only axis 0 may differ"),
        (lambda x: tc.concat([]), tc.ArgumentError, "empty"),
        (lambda x: tc.split(x, 2, 1), tc.ShapeError, "does not divide the 3 cells"),
        (lambda x: tc.split(x, [-2, 4]), tc.ShapeError, "no other negative"),
        (lambda x: tc.split(x, [-1, -1]), tc.ShapeError, "one -1"),
        (lambda x: tc.broadcast_to(x, [4, 3]), tc.ShapeError, "does not broadcast"),
        (lambda x: tc.gather(x, [0.5]), tc.DTypeError, "must be integers"),
        (lambda x: tc.pad(x, [(1, 1)]), tc.ShapeError, "each of its 2 axes"),
        (lambda x: tc.pad(x, [(-3, 0), (0, 0)]), tc.ShapeError, "crop more"),
        (lambda x: tc.pad(x[:0], [(1, 0), (0, 0)], "edge"), tc.ShapeError, "0 cells"),
        (lambda x: x[2], tc.ShapeError, "index 2 is out of range"),
        (lambda x: x[0, 0, 0], tc.ShapeError, "at most 2"),
        (lambda x: x[::0], tc.ArgumentError, "step"),
        (lambda x: x[[0, 1]], tc.ArgumentTypeError, "tc.gather"),
        (lambda x: list(x[0, 0]), tc.ArgumentTypeError, "iterate"),
    ],
)
def test_mistakes_are_explained(build, error, message):
    with pytest.raises(error, match=message):
        build(tc.placeholder("float32", [2, 3]))
