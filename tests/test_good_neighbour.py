"""Threads, forks, signals and processor limits."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tfconv as tc
from tests.harness import LARGE_LAYERS, Checker, assert_same_bits, compute, compute_all
from tests.oracle import FORWARD, Layer
from tests.processes import call_in_fresh_process, linux_only, run_python

PARALLEL_LAYER = Layer((56, 56), (3, 3), 64, 64, batch=2)


@pytest.mark.large
def test_many_threads_share_a_session(session):
    layers = [LARGE_LAYERS[name] for name in ("3x3", "5x5", "7-taps")]
    jobs = [(layer, layer.normal_operands(seed)) for seed in range(4) for layer in layers]
    with ThreadPoolExecutor(6) as pool:
        concurrent = list(pool.map(lambda job: compute_all(session, *job), jobs))
    for job, results in zip(jobs, concurrent, strict=True):
        for result, alone in zip(results, compute_all(session, *job), strict=True):
            assert_same_bits(result, alone)


@pytest.mark.large
def test_many_threads_share_a_compiled_function(session):
    images = [LARGE_LAYERS["3x3"].normal_operands(seed).x for seed in range(6)]
    w = LARGE_LAYERS["3x3"].normal_operands().w
    x = tc.placeholder("float32", [None, None, None, 64])
    twice = session.compile(tc.conv2D(tc.conv2D(x, w), w), [x])
    with ThreadPoolExecutor(6) as pool:
        concurrent = list(pool.map(twice, images * 8))
    for result, alone in zip(concurrent, [twice(image) for image in images] * 8, strict=True):
        assert_same_bits(result, alone)


def forked(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    return child


def exit_codes(children):
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def run_fork_and_run_in_both(options):
    with tc.Session(**options, threads=2) as session:
        check = Checker(session).check
        check(PARALLEL_LAYER)
        child = forked(check, PARALLEL_LAYER)
        check(PARALLEL_LAYER)
        return exit_codes([child])


@linux_only
@pytest.mark.host
def test_a_session_works_on_both_sides_of_a_fork(session_options):
    assert call_in_fresh_process(run_fork_and_run_in_both, session_options) == [0]


def fork_beside_a_busy_thread(activity):
    def unseen_layers():
        for taps in itertools.count(2):
            yield Layer((20,) * (1 + taps % 2), (taps,) * (1 + taps % 2), taps, taps + 16)

    layers = unseen_layers() if activity == "compiling" else itertools.repeat(PARALLEL_LAYER)
    stop = threading.Event()
    with tc.Session(threads=2) as session, ThreadPoolExecutor(1) as pool:

        def keep_busy():
            for layer in itertools.takewhile(lambda _: not stop.is_set(), layers):
                compute_all(session, layer, layer.operands(np.ones))

        def check_in_child(layer):
            Checker(session).check(layer, primitives=[FORWARD])

        compute(session, PARALLEL_LAYER, FORWARD, PARALLEL_LAYER.operands(np.ones))
        busy = pool.submit(keep_busy)
        # The parent never runs the float64 layer, so those children have to compile.
        children = []
        for layer in [PARALLEL_LAYER, Layer((9, 9), (3, 3), 8, 8, dtype="float64")] * 3:
            time.sleep(0.05)
            children.append(forked(check_in_child, layer))
        stop.set()
        busy.result()
    return exit_codes(children)


@linux_only
@pytest.mark.parametrize("activity", ["compiling", "running"])
def test_a_fork_beside_a_busy_thread_finishes(activity, tmp_path):
    empty_cache = {"TFCONV_CACHE_DIR": str(tmp_path)}
    codes = call_in_fresh_process(fork_beside_a_busy_thread, activity, environment=empty_cache)
    assert codes == [0] * 6


def interrupt(work, delay):
    """Repeat `work` until a Ctrl-C, sent after `delay` seconds, stops it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit "ignore".

    def repeat():
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            work()

    with pytest.raises(KeyboardInterrupt):
        repeat()


def results_around_interrupts(options):
    x, w, _ = PARALLEL_LAYER.normal_operands()
    with tc.Session(**options, threads=2) as session:
        convolve = tc.jit(lambda x: tc.conv2D(x, w), session=session)
        results = [convolve(x)]
        for delay in np.linspace(0.01, 0.03, 10):
            interrupt(lambda: convolve(-x), delay)
            results.append(convolve(x))
    return results


@linux_only
@pytest.mark.host
def test_ctrl_c_leaves_the_session_usable(session_options):
    first, *later = call_in_fresh_process(results_around_interrupts, session_options)
    for result in later:
        assert_same_bits(result, first)


def interrupt_one_endless_convolution():
    layer = Layer((2**22,), (2**16,), 16, 16, padding="VALID")  # 140 TFLOP: many minutes.
    operands = layer.operands(lambda shape: np.zeros(shape, layer.dtype))
    with tc.Session(algorithm="direct", threads=2) as session:
        interrupt(lambda: compute(session, layer, FORWARD, operands), delay=2)
        return compute(session, PARALLEL_LAYER, FORWARD, PARALLEL_LAYER.operands(np.ones))


@linux_only
def test_ctrl_c_does_not_wait_for_a_long_convolution():
    assert call_in_fresh_process(interrupt_one_endless_convolution, timeout=60).max() == 9 * 64


def progress_seen_by_another_thread():
    """When this thread got to run during another's convolution, from 0 (start) to 1 (end)."""
    x, w, _ = Layer((128, 128), (15, 15), 64, 64, batch=2).operands(np.ones)
    with tc.Session(algorithm="direct", threads=1) as session, ThreadPoolExecutor(1) as pool:
        convolve = tc.jit(lambda x: tc.conv2D(x, w), session=session)
        convolve(x)

        def timed():
            start = time.monotonic()
            convolve(x)
            return start, time.monotonic()

        sys.setswitchinterval(1000)  # The GIL now changes hands only when it is given up.
        running, ticks = pool.submit(timed), []
        while not running.done():
            ticks.append(time.monotonic())
            time.sleep(0.001)
    start, end = running.result()
    return (np.array(ticks) - start) / (end - start)


def test_a_convolution_releases_the_gil():
    progress = call_in_fresh_process(progress_seen_by_another_thread)
    assert ((progress > 0.25) & (progress < 0.75)).any()


def busy_share_while_idle():
    with tc.Session(threads=2) as session:
        compute_all(session, PARALLEL_LAYER, PARALLEL_LAYER.normal_operands())
        time.sleep(0.2)  # Workers may spin briefly first.
        start, pause = time.process_time(), 0.5
        time.sleep(pause)
        return (time.process_time() - start) / pause


def test_idle_workers_sleep():
    assert call_in_fresh_process(busy_share_while_idle) < 0.05


def threads_after_a_run(threads, pinned):
    """Counted by the kernel, since workers are not Python threads. The caller is one of them."""
    if pinned:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tc.Session(threads=threads) as session:
        compute_all(session, PARALLEL_LAYER, PARALLEL_LAYER.normal_operands())
        return len(list(Path("/proc/self/task").iterdir()))


@linux_only
@pytest.mark.parametrize(
    ("threads", "pinned", "environment", "expected"),
    [
        pytest.param(1, False, {}, 1, id="one-asked-for"),
        pytest.param(2, False, {}, 2, id="two-asked-for"),
        pytest.param(None, True, {}, 1, id="affinity"),
        pytest.param(None, False, {"OMP_NUM_THREADS": "1"}, 1, id="OMP_NUM_THREADS"),
    ],
)
def test_thread_limits_are_honoured(threads, pinned, environment, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    count = call_in_fresh_process(threads_after_a_run, threads, pinned, environment=environment)
    assert count == expected


@linux_only
def test_importing_and_building_start_no_thread_and_load_no_compiler():
    script = """
import os, sys
import numpy as np
import tfconv as tc
tc.conv2D(np.ones((1, 4, 4, 1)), np.ones((3, 3, 1, 1)))
print(len(os.listdir("/proc/self/task")), "llvmlite" in sys.modules)
"""
    assert run_python("-c", script).split() == ["1", "False"]
