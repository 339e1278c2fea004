"""The processor's FMA peak, and the share of it that the direct 3x3 kernel reaches."""

import functools
import statistics

import attrs
import numpy as np

from benchmarks import options
from benchmarks.contenders.base import Settings
from benchmarks.contenders.tfconv import Library
from benchmarks.report import Table, number, processor
from benchmarks.tables import LAYERS
from benchmarks.timing import time_warm
from benchmarks.workloads import Problem
from tfconv.engines.cpu import job, memory
from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine
from tfconv.engines.cpu.machine import host
from tfconv.engines.cpu.pool import array

ROWS = ("3x3-56", "3x3-14", "3x3-batch1")
ROUNDS = 9
SINGLE = np.dtype(np.float32)
CHAINS, TRIPS, TASKS = 12, 50_000, 32


@attrs.frozen
class Multiply(Routine):
    """Independent chains of FMAs on registers. Random operands draw the power that real ones do."""

    def emit(self, k: Function, _: Pointer, task: Int, scratch: Pointer, data: Pointer) -> None:
        lanes = k.machine.lanes(SINGLE)
        *chains, factor, addend = (
            (data.of(SINGLE) + i * lanes).load(lanes) for i in range(CHAINS + 2)
        )
        with k.loop(TRIPS, carry=chains):
            chains[:] = [chain.fma(factor, addend) for chain in chains]
        for i, chain in enumerate(chains):
            (scratch.of(SINGLE) + i * lanes).store(chain)


def main() -> None:
    threads = options.parser(__doc__).parse_args().threads
    machine = host()
    flops = 2 * machine.lanes(SINGLE) * CHAINS * TRIPS * TASKS
    stage = job.Stage(
        Multiply(), job.Table.of([0]), (array(0),), TASKS, 1e7, CHAINS * machine.vector_bytes
    )
    run, scratch_bytes = job.Team(machine, threads).link([stage], 1, 0, True)
    data = np.random.default_rng(0).uniform(-1, 1, 16 * (CHAINS + 2)).astype(SINGLE)
    peak = functools.partial(run, data, memory.borrow(scratch_bytes))

    print(f"{processor()}, threads={threads}, algorithm=direct.\n")
    library = Library(Settings(threads=threads, algorithm="direct"))
    table = Table("Row", "Pass", "GFLOP/s", "Peak GFLOP/s", "Share")
    for problem in (Problem(layer) for layer in LAYERS if layer.name in ROWS):
        x, w = problem.random_operands()
        convolve = library.build(problem, w).bind(x, w)
        rates = [
            [
                work / statistics.median(time_warm(call, 0.1)) / 1e9
                for call, work in ((convolve, problem.flops), (peak, flops))
            ]
            for _ in range(ROUNDS)
        ]
        reached, most = map(statistics.median, zip(*rates, strict=True))
        table.row(
            problem.layer.name, "forward", number(reached), number(most), f"{reached / most:.0%}"
        )


if __name__ == "__main__":
    main()
