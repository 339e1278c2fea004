import collections
import gc
import itertools
import weakref

import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import ramp

X, W = ramp(2, 5, 2), ramp(2, 2, 2)
Y = X[:, :-1] @ W[0] + X[:, 1:] @ W[1]


@pytest.fixture
def x():
    return tc.placeholder("float32", [None, None, 2], name="x")


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        unaligned,
        np.ndarray.tolist,
        lambda array: array.astype(">f4"),
        lambda array: array.astype("uint8"),
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.view(Subclass),
    ],
)
def test_the_short_cut_is_not_fooled_by_other_kinds_of_array(recorded, x, disguise):
    w = tc.placeholder("float32", W.shape)
    one = recorded.compile(tc.conv1D(x, W), [x])
    two = recorded.compile(tc.conv1D(x, w), [w, x])
    three = recorded.compile(tc.conv1D(x, w), [w, tc.placeholder("float32", []), x])
    for array in (X, X, disguise(X), disguise(X)):
        for result in (one(array), two(W, array), three(W, np.zeros((), "float32"), array)):
            np.testing.assert_array_equal(result, Y, strict=True)


def test_bad_feeds_leave_a_compiled_function_usable(session, x):
    function = session.compile(tc.conv1D(x, W), [x])
    function(X)
    for arrays, message in [
        ((), "takes 1 arrays"),
        ((X, X), "given 2"),
        ((X[0],), r"'x' has shape \[5, 2\]"),
        ((X * 1j,), r"tc\.cast"),
        ((np.ma.masked_array(X),), "masked"),
        ((x,), "no value"),
    ]:
        with pytest.raises(tc.Error, match=message):
            function(*arrays)
    np.testing.assert_array_equal(function(X), Y)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda session, x: session.run("x"), "fetches must be tensors"),
        (lambda session, x: session.run(x, [X]), "must map tensors"),
        (lambda session, x: session.run(x, {"x": X}), "only tensors can be fed"),
        (lambda session, x: session.compile(x, x), r"as in \[x\]"),
        (lambda session, x: session.compile(x, [x, x]), "twice"),
        (lambda session, x: session.compile(x), "no feed"),
        (lambda session, x: tc.evaluate(x, session="numpy"), r"tc\.Session"),
        (lambda session, x: tc.Session("abacus"), "engine"),
        (lambda session, x: tc.Session("numpy", threads=0), "threads"),
        (lambda session, x: tc.Session("numpy", algorithm="fast"), "algorithm"),
    ],
)
def test_misuse(session, x, misuse, message):
    with pytest.raises(tc.Error, match=message):
        misuse(session, x)


def test_results_are_arranged_like_the_fetches(session):
    pair = collections.namedtuple("pair", "left right")
    one, two = tc.constant(1), tc.constant(2)
    fetches = {"a": [one, (two,)], "b": pair(two, one), "c": []}
    for result in (session.run(fetches), session.compile(fetches)()):
        assert result == {"a": [1, (2,)], "b": (2, 1), "c": []}
        assert result["b"].left == 2
    assert session.run([one]) == session.compile([one])() == [1]


def test_results_alias_nothing(session, x):
    weights = W.copy()
    w = tc.constant(weights)
    weights[...] = 0
    fetches = [x, w, tc.conv1D(x, w), tc.conv1D(x, w), tc.shape(x), tc.cast(x, "float32")]
    results = session.run(fetches, {x: X}) + session.run(fetches, {x: X})
    np.testing.assert_array_equal(results[2], Y)
    assert all(result.flags.writeable for result in results)
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations([X, *results], 2)))


def test_fed_sizes_are_bound_by_value(session):
    sizes = tc.placeholder("int32", [None])
    function = session.compile(tc.conv1DBackpropInput(sizes, W, Y, strides=2), [sizes])
    for extent in (8, 9, 8):
        assert function(np.array([2, extent, 2], "int32")).shape == (2, extent, 2)
    assert function([9]).shape == (2, 9, 2)
    with pytest.raises(tc.ShapeError, match="out_backprop"):
        function([2, 10, 2])


def test_sizes_cannot_come_from_computed_data(session):
    sizes = tc.variable(X.shape)
    with pytest.raises(tc.ShapeError, match="computed data"):
        session.run(tc.conv1DBackpropInput(sizes, W, Y))


def test_a_result_beyond_memory_is_refused_before_any_kernel_is_made(recorded, engine):
    y = tc.conv2D(ramp(1, 1, 1, 1), ramp(1, 1, 1, 1), padding=2**23)
    with pytest.raises(tc.OutOfMemoryError, match=r"conv2D.*TiB"):
        recorded.run(y)
    assert engine.bound == []


def test_a_rebuilt_graph_is_bound_once_and_never_folded(recorded, engine):
    for scale in (1, 2, 3):
        np.testing.assert_array_equal(recorded.run(tc.conv1D(X * scale, W)), Y * scale)
    assert (len(engine.bound), engine.runs) == (1, 3)


def test_a_repeated_run_is_not_lowered_again(session, x, monkeypatch):
    y = tc.conv1D(x, W)
    session.run(y, {x: X})
    monkeypatch.delattr("tfconv.runtime.executable.lower")
    np.testing.assert_array_equal(session.run(y, {x: X[:1]}), Y[:1])


def test_a_constant_is_prepared_once_and_a_feed_on_every_run(recorded, engine, x):
    w = tc.constant(W)
    y = tc.conv1D(x, w)
    recorded.run(y, {x: X})
    recorded.run([y, y], {x: X[:1]})
    assert len(engine.prepared) == 1
    for fetches in (y, [y, y]):
        assert (np.array(recorded.run(fetches, {x: X, w: -W})) == -Y).all()
    assert len(engine.prepared) == 3
    assert [each.constant_filter for each in engine.bound] == [True, True, False, False]


def test_a_dropped_graph_frees_its_data_without_the_collector(recorded, engine, x):
    w = tc.constant(W)
    y = tc.conv1D(x, w)
    recorded.run(y, {x: X})
    references = [weakref.ref(w.op.snapshot.array), *engine.prepared]
    gc.disable()
    try:
        del w, y
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_compiled_function_outlives_its_session_and_graph(x):
    with tc.Session("numpy") as session:
        function = session.compile(tc.conv1D(x, W), [x])
    with pytest.raises(tc.ClosedSessionError):
        session.run(x, {x: X})
    reference = weakref.ref(session)
    del session
    assert reference() is not None
    np.testing.assert_array_equal(function(X), Y)


def test_explain_shows_the_plan_and_runs_nothing(recorded, engine, x):
    text = recorded.explain(tc.conv1D(x, W), {x: X})
    for part in ("conv1D (forward)", "float32[2, 4, 2]", "recording", "128 FLOPs", "176 bytes"):
        assert part in text
    assert engine.runs == 0
