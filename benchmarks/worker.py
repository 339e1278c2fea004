"""The side of a race that runs inside a contender's process."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import contenders, reference, tables
from benchmarks.contenders.base import Builder, Settings
from benchmarks.process import memory_of
from benchmarks.timing import time_once, time_warm
from benchmarks.workloads import Problem

AUDITION_SECONDS = 0.015
# A first call any longer than this is not down to compiling, and is not worth repeating.
HOPELESS_SECONDS = 1.0


class Trial:
    """One variant of one contender, built and holding its operands."""

    def __init__(self, build: Builder, problem: Problem, first: np.ndarray, second: np.ndarray):
        self._sweep, self._operands = problem.sweep, (first, second)
        self.kernel = build(problem, second)
        self.call = self.kernel.bind(first, second)
        if self._sweep:
            lengths = np.arange(self._sweep.shortest, problem.layer.extents[0])
            self._lengths = itertools.cycle(np.random.default_rng(0).permutation(lengths))

    def sample(self, seconds: float) -> list[float]:
        if self._sweep is None:
            return time_warm(self.call, seconds)
        signal, weights = self._operands
        lengths = itertools.islice(self._lengths, self._sweep.calls)
        return [sum(time_once(self.kernel.bind(signal[:, :n], weights)) for n in lengths)]


# What this process has built for the current problem, by variant: each times itself.
samplers: dict[str, Callable[[float], list[float]]] = {}
_contender = functools.cache(contenders.load)


def write_data(problem: Problem, folder: Path) -> None:
    """Saves the operands and the exact result for every contender to read."""
    first, second = problem.random_operands()
    np.save(folder / "first.npy", first)
    np.save(folder / "second.npy", second)
    np.save(folder / "exact.npy", reference.exact_result(problem, first, second))


def list_variants(name: str, settings: Settings, problem: Problem) -> list[str]:
    """Imports the library, if this process has yet to."""
    return list(_contender(name, settings).variants(problem))


def audition(name: str, settings: Settings, problem: Problem, folder: Path, variant: str) -> float:
    """Builds and checks a variant, and returns its best time over a few calls."""
    build = _contender(name, settings).variants(problem)[variant]
    trial = Trial(build, problem, *_read_operands(folder))
    results = []
    seconds = time_once(lambda: results.append(trial.call()))
    exact = np.load(folder / "exact.npy", mmap_mode="r")
    reference.check(trial.kernel.unload(results.pop()), np.asarray(exact), problem.layer.dtype)
    samplers[variant] = trial.sample
    if seconds > HOPELESS_SECONDS and name != contenders.TFCONV and problem.sweep is None:
        return seconds
    return min(trial.sample(AUDITION_SECONDS))


def keep_only(variant: str | None) -> None:
    """Frees the other variants, and any thread pools of theirs."""
    for other in samplers.keys() - {variant}:
        del samplers[other]


def sample(variant: str, seconds: float) -> list[float]:
    return samplers[variant](seconds)


def extra_memory(settings: Settings, problem: Problem, folder: Path) -> int:
    """Peak bytes that tfconv adds to a fresh process to compile and run the problem.

    A tiny layer runs first, so that LLVM's own code is not counted.
    """
    build = _contender(contenders.TFCONV, settings).build
    tiny = Problem(tables.TINY)
    Trial(build, tiny, *tiny.random_operands()).call()
    operands = _read_operands(folder)
    before = memory_of(os.getpid())
    Trial(build, problem, *operands).sample(seconds=0)
    return memory_of(os.getpid(), "VmHWM") - before


def _read_operands(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    return np.load(folder / "first.npy"), np.load(folder / "second.npy")
