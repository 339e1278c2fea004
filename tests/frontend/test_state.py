import gc
import os
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import Call, ramp
from tfconv.graph.tensor import apply

X, W = ramp(2, 5, 2), ramp(2, 2, 2)
Y = X[:, :-1] @ W[0] + X[:, 1:] @ W[1]


def test_reads_see_the_values_from_before_the_run(session):
    a, b = tc.variable(1.0), tc.variable(2.0)
    swap = tc.group(tc.assign(a, b), {"b": tc.group(tc.assign(b, a))})
    assert session.run([swap, a, b]) == [None, 1, 2]
    assert session.run([a, b]) == session.read([a, b]) == [2, 1]


def test_each_session_starts_a_variable_afresh(session):
    v = tc.variable([1, 2])
    assert session.run(tc.assign_add(v, [10, 10])).tolist() == [11, 12]
    assert tc.Session("numpy").run(v).tolist() == [1, 2]


def test_an_initial_tensor_is_computed_once_on_first_use(session):
    first = tc.variable(1.0)
    last = second = tc.variable(first * 2)
    for _ in range(sys.getrecursionlimit()):
        last = tc.variable(last)
    session.run(tc.assign(first, 5.0))
    assert session.run(last) == 10
    session.run(tc.assign(first, 0.0))
    assert session.run(second) == 10


def test_additions_to_one_variable_add_up(session):
    v = tc.variable(1)
    assert session.run([tc.assign_add(v, 10), tc.assign_add(v, 10)]) == [11, 11]
    assert session.run(v) == 21


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s, v: s.run([tc.assign(v, 1.0), tc.assign(v, 2.0)]), "both update the .* 'v'"),
        (lambda s, v: s.run([tc.assign(v, 1.0), tc.assign_add(v, 2.0)]), "both update"),
        (lambda s, v: s.run(tc.assign(v, 1.0), {v: 2.0}), "both fed"),
        (lambda s, v: tc.assign(v, [1.0, 2.0]), "never changes"),
        (lambda s, v: tc.assign(v, 1j), r"tc\.cast"),
        (lambda s, v: tc.assign(v + 1, 1.0), r"tc\.variable"),
        (lambda s, v: tc.assign_add(tc.variable(True), True), "bool"),
        (lambda s, v: tc.group(v, 3), "tensors and groups"),
        (lambda s, v: tc.variable(tc.placeholder("float32", [None])), "must be known"),
        (lambda s, v: s.run(tc.variable(tc.placeholder("float32", []))), "initial value"),
        (lambda s, v: s.read(v), r"as in \[v\]"),
    ],
)
def test_misuse(session, misuse, message):
    v = tc.variable(0.0, name="v")
    with pytest.raises(tc.Error, match=message):
        misuse(session, v)
    assert session.run(v) == 0


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_run_that_fails_changes_nothing(session, failure):
    def fail(_):
        raise failure

    v = tc.variable(0.0)
    update = tc.assign_add(v, 1.0)
    with pytest.raises(failure):
        session.run([update, apply(Call(fail), [update])])
    assert session.run(update) == 1


def test_state_shares_memory_with_nothing_that_the_caller_can_write(session):
    fed = np.ones(3)
    x, a, b = tc.placeholder("float64", [3]), tc.variable(np.zeros(3)), tc.variable(np.zeros(3))
    for result in session.run([tc.assign(a, x), tc.assign(b, x + 1), a], {x: fed}):
        result[...] = -1
    fed[...] = session.run(a)[...] = -1
    assert [each.tolist() for each in session.read([a, b])] == [[1, 1, 1], [2, 2, 2]]
    assert not session.read([a])[0].flags.writeable


def test_threads_lose_no_update_and_see_whole_commits(session):
    up, down = tc.variable(0), tc.variable(0)
    step = session.compile(tc.group(tc.assign_add(up, 1), tc.assign(down, down - 1)))
    balance, seen = session.compile(up + down), set()

    def work():
        for _ in range(300):
            step()
            seen.add(int(balance()))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert session.run([up, down]) == [1200, -1200]
    assert seen == {0}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_forked_during_an_update_can_update(session):
    inside, forked = threading.Event(), threading.Event()
    v = tc.variable(0)
    update = tc.assign_add(v, 1)
    pause = apply(Call(lambda _: (inside.set(), forked.wait())), [update])
    thread = threading.Thread(target=session.run, args=[pause])
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        threading.Timer(20, os._exit, [99]).start()
        os._exit(int(session.run(update)))
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("derive", [lambda w: w, lambda w: w * 1])
def test_a_filter_is_prepared_once_for_each_version(recorded, engine, derive):
    x, w = tc.placeholder("float32", [None, 5, 2]), tc.variable(W)
    y = tc.conv1D(x, derive(w))
    for version in (1, 2):
        for batch in (1, 2, 1):
            np.testing.assert_array_equal(recorded.run(y, {x: X[:batch]}), version * Y[:batch])
        assert len(engine.prepared) == version
        recorded.run(tc.assign_add(w, W))
    assert all(each.constant_filter for each in engine.bound)


def test_an_update_frees_what_idle_runners_prepared(recorded, engine):
    w = tc.variable(W)
    y = tc.conv1D(tc.conv1D(X, w * 2), w * 2)
    update = recorded.compile(tc.assign_add(w, W))
    update()
    recorded.run(y)
    assert len(engine.prepared) == 1
    update()
    assert engine.prepared[0]() is None


def test_a_filter_that_the_run_assigns_is_not_constant(recorded, engine):
    w = tc.variable(W)
    step = recorded.compile([tc.conv1D(X, w), tc.assign_add(w, W)])
    for version in (1, 2):
        np.testing.assert_array_equal(step()[0], version * Y)
    assert not engine.bound[0].constant_filter


def test_a_dropped_variable_frees_its_value(session):
    v = tc.variable(np.zeros(3))
    session.run(tc.assign_add(v, np.ones(3)))
    reference = weakref.ref(session.read([v])[0].base)
    del v
    gc.collect()
    assert reference() is None


def test_a_pickled_variable_is_a_new_one(session):
    v = tc.variable(1)
    copy, update = pickle.loads(pickle.dumps([v, tc.assign(v, 2)]))
    session.run(update)
    assert session.run([v, copy]) == [1, 2]


def test_each_run_draws_anew_and_a_fresh_session_repeats(session):
    y = tc.dropout(np.ones(64), 0.5, seed=1)
    first, second = session.run(y), session.run(y)
    assert (first != second).any()
    np.testing.assert_array_equal(tc.Session("numpy").run(y), first)
    assert session.step == 2
    session.step = 1
    np.testing.assert_array_equal(session.run(y), second)
