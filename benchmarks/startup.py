"""What tfconv costs apart from arithmetic: import, a first call, a new size, a tiny call."""

import statistics
import tempfile

from benchmarks import options, overheads, tables
from benchmarks.contenders import TFCONV
from benchmarks.process import Process
from benchmarks.report import Table, milliseconds, number, print_conditions


def main() -> None:
    parser = options.parser(__doc__)
    options.add_passes(parser)
    options.add_algorithm(parser)
    arguments = parser.parse_args()

    problems = options.problems(arguments, tables.LAYERS)
    settings = options.settings(arguments)
    print_conditions(settings, [TFCONV])
    table = Table("Row", "Pass", "First call ms", "From disk ms", "New size ms", "Worst size ms")
    first_calls, new_sizes = [], []
    for problem in problems:
        with tempfile.TemporaryDirectory() as cache:
            environment = {"TFCONV_CACHE_DIR": cache}
            with Process(settings.threads, environment) as process:
                cold = process.call(overheads.first_call_seconds, settings, problem)
            with Process(settings.threads, environment) as process:
                from_disk = process.call(overheads.first_call_seconds, settings, problem)
                extras = process.call(overheads.new_size_seconds, settings, problem)
        first_calls.append(cold)
        new_sizes += extras
        times = (cold, from_disk, statistics.median(extras), max(extras))
        table.row(problem.layer.name, problem.pass_.value, *map(milliseconds, times))

    print(f"\n- Import: {milliseconds(overheads.import_seconds())} ms.")
    print(
        f"- First call with an empty kernel cache: {milliseconds(statistics.median(first_calls))} "
        f"ms at the median, {milliseconds(max(first_calls))} ms at most."
    )
    print(f"- A new size: {milliseconds(statistics.median(new_sizes))} ms extra at the median.")
    with Process(settings.threads) as process:
        for name, seconds in process.call(overheads.tiny_call_seconds, settings).items():
            print(f"- A tiny call through `{name}`: {number(seconds * 1e6)} µs.")


if __name__ == "__main__":
    main()
