"""Times one step of SGD with momentum on whole networks, beside PyTorch, and its peak memory."""

from benchmarks import options
from benchmarks.contenders import PYTORCH, TFCONV
from benchmarks.networks.table import TRAINING, WARM_UP
from benchmarks.process import Process
from benchmarks.race import Entrant, open_arena
from benchmarks.report import Table, milliseconds, number, print_conditions, print_summary
from benchmarks.training import worker

NAMES = (TFCONV, PYTORCH)
MEBIBYTE = 2**20


class TrainingEntrant(Entrant):
    stage = worker
    round_seconds = 0.3
    enough_seconds = 4.0


def main() -> None:
    parser = options.parser(__doc__)
    options.add_algorithm(parser)
    options.add_rounds(parser)
    arguments = parser.parse_args()
    settings = options.settings(arguments)
    by_label = {each.label: each for each in TRAINING}
    print_conditions(settings, NAMES)
    table = Table(
        *("Network", "Built by", "tfconv ms", "PyTorch ms", "vs PyTorch"),
        *("tfconv MiB", "PyTorch MiB"),
        first_width=18,
    )
    entrants, results = [TrainingEntrant(name, settings) for name in NAMES], []
    with open_arena(entrants, arguments.rounds, settings.threads) as arena:
        arena.enter(WARM_UP, entrants)
        for label in options.choose(arguments.rows, by_label, "--rows"):
            results.append(result := arena.race(by_label[label]))
            peaks = []
            for name in NAMES:
                with Process(settings.threads) as process:
                    row = (by_label[label], arena.folder, result.timings[name].variant)
                    peaks.append(process.call(worker.peak_bytes, name, settings, *row))
            table.row(
                *(label + " †" * result.disturbed, result.timings[TFCONV].variant),
                *(milliseconds(result.timings[name].seconds) for name in NAMES),
                number(result.speedup_over(PYTORCH), "x"),
                *(number(peak / MEBIBYTE) for peak in peaks),
            )
    print_summary(results)


if __name__ == "__main__":
    main()
