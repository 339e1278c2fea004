"""Times `tfconv.interop.scipy` beside the best of `scipy.signal` and `scipy.ndimage`."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage, signal

from benchmarks import reference
from benchmarks.report import Table, milliseconds, number
from benchmarks.timing import time_in_turns
from tfconv.interop import scipy as ours

Shape = tuple[int, ...]
# The shapes of the data and of the filter.
SIGNALS = ((50, 5), (3001, 31), (100_003, 7), (200_000, 501), (10**6, 20_001))
ROWS = (
    *(((n,), (k,)) for n, k in SIGNALS),
    *(((n, n + 3), (k, k)) for n, k in ((16, 3), (125, 5), (509, 9), (1021, 3), (700, 41))),
    *(((n, n + 1, n + 2), (k,) * 3) for n, k in ((8, 3), (40, 5), (100, 3), (90, 7), (70, 15))),
)
DTYPES = ("float32", "float64")
MOST_DIRECT_PRODUCTS = 3e8


def random_rows(count: int, seed: int) -> Iterator[tuple[str, Shape, Shape, str, str]]:
    """Of 10 to 2 million cells, under filters of any size up to the data's."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        rank, cells = random.integers(1, 4), 10 ** random.uniform(1, 6.3)
        shape = np.ceil(cells ** (1 / rank) * random.uniform(0.7, 1.4, rank))
        taps = np.ceil(shape ** random.uniform(0.1, 0.9))
        words = [("convolve", "correlate"), ("full", "same", "valid"), DTYPES]
        function, mode, dtype = (str(random.choice(each)) for each in words)
        yield function, tuple(map(int, shape)), tuple(map(int, taps)), mode, dtype


def peers(function: str, x: np.ndarray, w: np.ndarray, mode: str) -> dict[str, Callable]:
    flipped = w if function == "convolve" else np.flip(w).copy()
    calls = {
        function: functools.partial(getattr(signal, function), x, w, mode),
        "fftconvolve": functools.partial(signal.fftconvolve, x, flipped, mode),
        "oaconvolve": functools.partial(signal.oaconvolve, x, flipped, mode),
    }
    if mode == "same" and x.size * w.size < MOST_DIRECT_PRODUCTS:
        direct = getattr(ndimage, function + "1d" * (x.ndim == 1))
        calls["ndimage"] = functools.partial(direct, x, w, mode="constant")
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="time 60 random calls instead of the table")
    seed, random, ratios = parser.parse_args().seed, np.random.default_rng(0), []
    functions = dict(zip(DTYPES, ("convolve", "correlate"), strict=True))
    rows = [(functions[dtype], *row, "same", dtype) for row in ROWS for dtype in DTYPES]
    table = Table("Data", "Filter  ", "Call", "tfconv ms", "Best of SciPy", "Its ms", "vs best")
    for function, shape, taps, mode, dtype in rows if seed is None else random_rows(60, seed):
        x, w = (random.standard_normal(each, dtype) for each in (shape, taps))
        call = functools.partial(getattr(ours, function), x, w, mode)
        exact = peers(function, np.float64(x), np.float64(w), mode)["fftconvolve"]()
        reference.check(call(), exact, dtype)
        seconds = time_in_turns({"tfconv": call} | peers(function, x, w, mode))
        taken, best = seconds.pop("tfconv"), min(seconds, key=seconds.__getitem__)
        ratios.append(seconds[best] / taken)
        table.row(
            *("×".join(map(str, each)) for each in (shape, taps)), f"{function}, {mode}, {dtype}",
            milliseconds(taken), best, milliseconds(seconds[best]), number(ratios[-1], "x"),
        )  # fmt: skip
    mean = statistics.geometric_mean(ratios)
    print(f"\n- Geometric mean {mean:.2f}x, minimum {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()
