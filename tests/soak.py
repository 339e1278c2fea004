"""Threads, new shapes, training and forks at once: `python -m tests.soak [SECONDS]`, on Linux.

Bounded caches fill in the first minutes, so the default is ten.
"""

import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tfconv as tc
from tests.training.support import Classifier, batch
from tfconv import train

# The filters' shapes, and the most cells on an axis. They take Winograd, depthwise and the FFT.
KINDS = (((3, 3, 32, 32), 32, 60), ((3, 3, 1, 24), 24, 90), ((29, 31, 1, 1), 1, 300))
MOST_GROWTH = 1.15  # of resident memory, from the second quarter of the time to the last


def convolve_a_new_shape(session, random):
    taps, channels, most = KINDS[random.integers(len(KINDS))]
    x = np.ones((random.integers(1, 3), *random.integers(32, most, 2), channels), "float32")
    y = tc.conv2D(x, np.ones(taps, "float32"))
    y, dw = session.run([y, tc.conv2DBackpropFilter(x, taps, tc.ones_like(y))])
    np.testing.assert_allclose(y, np.prod(taps[:3]), 1e-4)
    np.testing.assert_allclose(dw, y[..., 0].size, 1e-4)


def main(seconds=600):
    session, stop, sizes = tc.Session(), threading.Event(), []
    graph = Classifier.build().graph(train.Adam(), session=session)

    def in_a_child(random):
        (own,) = random.spawn(1)
        if not (child := os.fork()):
            try:
                convolve_a_new_shape(session, own)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        time.sleep(0.5)

    def repeat(seed, work):
        random, count = np.random.default_rng(seed), 0
        while not stop.is_set():
            work(random)
            count += 1
        return count

    works = [
        *[lambda random: convolve_a_new_shape(session, random)] * 2,
        lambda random: graph.step(batch(size=int(random.integers(1, 600)))),
        in_a_child,
    ]
    with ThreadPoolExecutor(len(works)) as pool:
        counts = pool.map(repeat, range(len(works)), works)
        for _ in range(20):
            time.sleep(seconds / 20)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(pages * os.sysconf("SC_PAGE_SIZE") >> 20)
        stop.set()
        print(f"runs: {list(counts)}; resident MiB: {sizes}")
    assert max(sizes[15:]) < MOST_GROWTH * max(sizes[5:10])


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
