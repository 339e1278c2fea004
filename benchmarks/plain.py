"""Times `tfconv.interop.scipy.convolve` beside the best of `scipy.signal` and `scipy.ndimage`."""

import functools
import math
import statistics

import numpy as np
from scipy import ndimage, signal

from benchmarks import reference
from benchmarks.report import Table, milliseconds, number
from benchmarks.timing import time_once
from tfconv.interop.scipy import convolve

# The shapes of the data and of the filter.
ROWS = (
    *(
        ((n,), (k,))
        for n, k in ((50, 5), (3001, 31), (100_003, 7), (200_000, 501), (10**6, 20_001))
    ),
    *(((n, n + 3), (k, k)) for n, k in ((16, 3), (125, 5), (509, 9), (1021, 3), (700, 41))),
    *(((n, n + 1, n + 2), (k,) * 3) for n, k in ((8, 3), (40, 5), (100, 3), (90, 7), (70, 15))),
)
MOST_DIRECT_PRODUCTS = 3e8
ROUNDS = 5


def main() -> None:
    random, ratios = np.random.default_rng(0), []
    table = Table("Data", "Filter  ", "dtype  ", "tfconv ms", "Best of SciPy", "Its ms", "vs best")
    for (shape, taps), dtype in ((row, dtype) for row in ROWS for dtype in ("float32", "float64")):
        x, w = (random.standard_normal(each, dtype) for each in (shape, taps))
        calls = {
            function.__name__ if function is not convolve else "tfconv": functools.partial(
                function, x, w, "same"
            )
            for function in (convolve, signal.convolve, signal.fftconvolve, signal.oaconvolve)
        }
        if math.prod((*shape, *taps)) < MOST_DIRECT_PRODUCTS:
            direct = ndimage.convolve1d if x.ndim == 1 else ndimage.convolve
            calls["ndimage"] = functools.partial(direct, x, w, mode="constant")
        reference.check(
            calls["tfconv"](), signal.fftconvolve(np.float64(x), np.float64(w), "same"), dtype
        )
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                repeats = min(max(round(0.01 / time_once(call)), 1), 100)
                samples[name].append(statistics.median(time_once(call) for _ in range(repeats)))
        seconds = {name: statistics.median(each) for name, each in samples.items()}
        ours, best = seconds.pop("tfconv"), min(seconds, key=seconds.__getitem__)
        ratios.append(seconds[best] / ours)
        sizes = ("×".join(map(str, each)) for each in (shape, taps))
        table.row(
            *sizes,
            dtype,
            milliseconds(ours),
            best,
            milliseconds(seconds[best]),
            number(ratios[-1], "x"),
        )
    print(
        f"\n- Geometric mean {statistics.geometric_mean(ratios):.2f}x, minimum {min(ratios):.2f}x."
    )


if __name__ == "__main__":
    main()
