"""SciPy on one channel: by FFT, by overlap-add and directly."""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import fft, ndimage, signal

from benchmarks.contenders.base import Builder, Kernel, Settings
from benchmarks.contenders.filtering import as_correlation, can_filter, filtering_kernel
from benchmarks.reference import part_of_full_convolution
from benchmarks.workloads import Pass, Problem

# Past this the direct methods lose by far, and ndimage's table of offsets takes gigabytes.
MOST_DIRECT_TAPS = 256


class Library:
    def __init__(self, settings: Settings) -> None:
        # Held open for the life of the process.
        self._workers = fft.set_workers(settings.threads)
        self._workers.__enter__()

    def variants(self, problem: Problem) -> dict[str, Builder]:
        if not can_filter(problem):
            return {}
        builders: dict[str, Builder] = {
            "fftconvolve": functools.partial(_from_full, convolve=signal.fftconvolve),
            "oaconvolve": functools.partial(_from_full, convolve=signal.oaconvolve),
        }
        if math.prod(problem.shapes[1]) <= MOST_DIRECT_TAPS:
            builders["ndimage"] = _ndimage
            if problem.layer.rank == 1:
                direct = functools.partial(signal.convolve, method="direct")
                builders["direct"] = functools.partial(_from_full, convolve=direct)
        return builders


def _from_full(problem: Problem, _: np.ndarray, convolve: Callable[..., np.ndarray]) -> Kernel:
    part = part_of_full_convolution(problem)
    if problem.pass_ is Pass.INPUT_GRADIENT:
        return filtering_kernel(problem, lambda dy, w: convolve(dy, w)[part])
    return filtering_kernel(problem, lambda x, other: convolve(x, np.flip(other))[part])


def _ndimage(problem: Problem, weights: np.ndarray) -> Kernel:
    weights, anchor = as_correlation(problem, weights)
    origin = [at - taps // 2 for at, taps in zip(anchor, weights.shape, strict=True)]
    return filtering_kernel(
        problem, lambda image, _: ndimage.correlate(image, weights, mode="constant", origin=origin)
    )
