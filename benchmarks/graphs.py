"""Times each stage of large graphs, in microseconds for each op of the forward pass."""

import gc
import itertools
import time
from collections.abc import Callable

import numpy as np

import tfconv as tc
from benchmarks.report import Table, number

SIZES = (1000, 10_000, 100_000)


def chain(x: tc.Tensor, ops: int) -> list[tc.Tensor]:
    """Like the others, it gives the result and then the tensors to differentiate for."""
    y = x
    for _ in range(ops // 2):
        y = tc.tanh(y) * x
    return [y, x]


def residual(x: tc.Tensor, ops: int) -> list[tc.Tensor]:
    y = x
    filters = [tc.variable(np.full((3, 3, 4, 4), -n, "float32")) for n in range(ops // 5)]
    for w in filters:
        y = tc.relu(tc.conv2D(y, w, padding="SAME")) + y
    return [y, *filters]


def wide(x: tc.Tensor, ops: int) -> list[tc.Tensor]:
    return [tc.concat([tc.reduce_sum(x * n, 1) for n in range(ops // 3)], 1), x]


def stages(build: Callable[[tc.Tensor, int], list[tc.Tensor]], ops: int) -> list[float]:
    gc.collect()
    x, marks = tc.placeholder("float32", [None, 6, 6, 4]), [time.perf_counter()]
    y, *sources = build(x, ops)
    marks.append(time.perf_counter())
    gradients = tc.gradients(y, sources)
    marks.append(time.perf_counter())
    function = tc.Session().compile(gradients, [x])
    for _ in range(2):
        marks.append(time.perf_counter())
        function(np.ones((2, 6, 6, 4), "float32"))
    marks.append(time.perf_counter())
    return [(end - start) / ops * 1e6 for start, end in itertools.pairwise(marks)]


def main() -> None:
    table = Table("Graph", "Ops", "Build", "Differentiate", "Lower", "First run", "Next run")
    for build in (chain, residual, wide):
        stages(build, SIZES[0])  # which compiles the kernels
        for ops in SIZES:
            table.row(build.__name__, f"{ops:,}", *map(number, stages(build, ops)))


if __name__ == "__main__":
    main()
