"""Large variables are overwritten, and yet nobody ever sees a value change."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import tfconv as tc
from tests.processes import call_in_fresh_process, linux_only
from tests.training.support import Classifier, batch
from tfconv import train

SIZE = 40_000


def counters():
    """Two variables that are overwritten and one that is replaced, which all count the steps."""
    variables = [tc.variable(np.zeros(size, "float32")) for size in (SIZE, SIZE, 1)]
    session = tc.Session()
    return (
        variables,
        session,
        session.compile(tc.group([tc.assign_add(v, 1 + 0 * v) for v in variables])),
    )


def address(session, variable):
    return session.read([variable])[0].ctypes.data


def test_memory_is_reused_unless_someone_can_see_it():
    (v, *_), session, step = counters()
    step()
    first = address(session, v)
    step()
    assert address(session, v) == first
    held = session.read([v])[0][5:]
    for _ in range(3):
        step()
    assert (held == 2).all()
    assert (session.run(v) == 5).all()
    assert not tc.Session().run(v).any()


def test_prepared_weights_follow_an_overwrite():
    w, x, session = tc.variable(np.ones((200, 200), "float32")), np.ones((3, 200)), tc.Session()
    infer, step = session.compile(x @ w), session.compile(tc.group(tc.assign(w, w + w)))
    for power in range(4):
        assert (infer() == 200 * 2**power).all()
        step()


def test_updates_read_each_others_old_values():
    a, b = (tc.variable(np.full((200, 200), value, "float32")) for value in (1, 2))
    session = tc.Session()
    step = session.compile([a, tc.group(tc.assign(a, a + tc.transpose(b)), tc.assign(b, a * b))])
    assert [step()[0][0, 0] for _ in range(5)] == [1, 3, 5, 11, 41]


def test_readers_on_other_threads_see_whole_steps():
    variables, session, step = counters()
    spread = session.compile(
        [tc.reduce_max(variables[0]), tc.reduce_min(variables[1]), variables[2]]
    )
    writer = threading.Thread(target=lambda: [step() for _ in range(2000)])
    writer.start()
    seen = []
    while writer.is_alive() or not seen:
        seen.append(np.ptp(np.hstack(spread())))
    assert not any(seen)
    assert session.run(variables[1])[0] == 2000


def torn_after_interrupts():
    variables, session, step = counters()
    step()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    torn = 0
    for delay in np.linspace(1e-5, 6e-4, 400):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(100):
                step()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            torn += np.ptp(np.hstack(session.read(variables))) > 0
    return torn


@linux_only
def test_an_interrupt_leaves_whole_steps():
    assert call_in_fresh_process(torn_after_interrupts) == 0


def torn_in_forks():
    variables, session, step = counters()
    step()
    threading.Thread(target=lambda: [step() for _ in iter(int, 1)], daemon=True).start()
    torn = 0
    for _ in range(40):
        if not (child := os.fork()):
            step()
            os._exit(int(np.ptp(np.hstack(session.read(variables))) > 0))
        torn += os.waitpid(child, 0)[1] != 0
    return torn


@linux_only
def test_a_fork_sees_whole_steps():
    assert call_in_fresh_process(torn_in_forks) == 0


def growth_over_steps():
    def resident_after(steps):
        for _ in range(steps):
            graph.step(feeds)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    graph, feeds = Classifier.build(hidden=200).graph(train.Adam()), batch()
    return -resident_after(200) + resident_after(10_000)


@linux_only
@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_steps():
    assert call_in_fresh_process(growth_over_steps) < 1 << 20
