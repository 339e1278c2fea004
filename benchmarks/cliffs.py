"""Times the shapes on which libraries slow down or run out of memory, with tfconv's peak memory."""

import math
from pathlib import Path

import numpy as np

from benchmarks import options, tables, worker
from benchmarks.contenders.base import Settings
from benchmarks.process import Process
from benchmarks.race import open_arena
from benchmarks.report import MISSING, RaceReport, number
from benchmarks.workloads import Problem

MEMORY_ALLOWANCE = 100e6


def memory_bound(problem: Problem) -> float:
    """Twice input plus output, where the input is both operands, and a fixed allowance."""
    cells = sum(math.prod(shape) for shape in problem.shapes)
    return 2 * cells * np.dtype(problem.layer.dtype).itemsize + MEMORY_ALLOWANCE


def peak_memory_cell(settings: Settings, problem: Problem, folder: Path) -> str:
    with Process(settings.threads) as fresh:
        peak = fresh.call(worker.extra_memory, settings, problem, folder)
    return number(peak / 1e6, " OVER" if peak > memory_bound(problem) else "")


def main() -> None:
    parser = options.parser(__doc__)
    options.add_race(parser, time_limit=10)
    arguments = parser.parse_args()

    cliffs = {problem.layer.name: problem for problem in tables.CLIFFS}
    problems = [cliffs[name] for name in options.choose(arguments.rows, cliffs, "--rows")]
    settings = options.settings(arguments)
    entrants = options.entrants(arguments)
    names = [entrant.name for entrant in entrants]
    report = RaceReport(settings, names, arguments.all_times, extra=["Peak MB", "Bound MB"])
    with open_arena(entrants, arguments.rounds, arguments.threads) as arena:
        for problem in problems:
            result = arena.race(problem)
            peak = MISSING
            if not arguments.peers_only:
                peak = peak_memory_cell(settings, problem, arena.folder)
            report.add(result, peak, number(memory_bound(problem) / 1e6))
    report.finish(arguments.json)


if __name__ == "__main__":
    main()
