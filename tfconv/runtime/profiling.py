"""Timing each step of a run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from tfconv.engines.protocol import Kernel
from tfconv.lowering.bound import Update
from tfconv.runtime.explain import flops, table, title
from tfconv.runtime.interpreter import Call, Interpreter

_HEADINGS = ("step", "op", "result", "algorithm", "ms", "share", "GFLOP/s")


class StepTime(NamedTuple):
    op: str
    result: str
    algorithm: str
    seconds: float
    # Those of the plain sum for a convolution, and otherwise 0.
    flops: int


@attrs.frozen(repr=False)
class Profile:
    """The median time of each step. It prints as a table."""

    steps: tuple[StepTime, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __repr__(self) -> str:
        seconds = self.seconds
        total = StepTime("", "", "", seconds, sum(step.flops for step in self.steps))
        rows = [
            (
                str(number),
                step.op,
                step.result,
                step.algorithm,
                f"{step.seconds * 1e3:.3f}",
                f"{step.seconds / seconds:.1%}" if seconds else "",
                f"{step.flops / step.seconds / 1e9:.1f}" if step.flops and step.seconds else "",
            )
            for number, step in [*enumerate(self.steps, start=1), ("total", total)]
        ]
        return table([_HEADINGS, *rows])


def profile(interpreter: Interpreter, feeds: Sequence[np.ndarray], repeats: int) -> Profile:
    """Steps are timed inside whole runs, so that they find the caches as a real run leaves them."""
    binding = interpreter.binding
    samples: list[list[float]] = [[] for _ in binding.steps]
    timed = [
        _timed_update(call, times, step.kernel) if type(step.op) is Update else _timed(call, times)
        for step, call, times in zip(binding.steps, interpreter.calls, samples, strict=True)
    ]
    for calls in (interpreter.calls, *[timed] * repeats):
        interpreter.compute(feeds, calls, step=0)
    return Profile(
        tuple(
            StepTime(
                title(step),
                ", ".join(str(binding.specs[slot]) for slot in step.outputs),
                step.kernel.algorithm,
                sorted(seconds)[repeats // 2],
                flops(step),
            )
            for step, seconds in zip(binding.steps, samples, strict=True)
        )
    )


def _timed(call: Call, samples: list[float]) -> Call:
    def function(*operands: Any) -> Any:
        start = time.perf_counter()
        results = call.function(*operands)
        samples.append(time.perf_counter() - start)
        return results

    return call._replace(function=function)


def _timed_update(call: Call, samples: list[float], kernel: Kernel) -> Call:
    """It may not overwrite the variables here, so it is timed on memory that is already in use."""
    assert kernel.write
    write = _timed(call._replace(function=kernel.write), samples).function

    def function(*operands: Any) -> Any:
        results = call.function(*operands)
        write(*operands, *results)
        return results

    return call._replace(function=function)
