"""Times LSTM inference beside ONNX Runtime, OpenVINO and PyTorch, and training beside PyTorch."""

from benchmarks import contenders, options, recurrent
from benchmarks.contenders import PYTORCH, TFCONV, TITLES
from benchmarks.networks import runtimes
from benchmarks.race import Entrant, open_arena
from benchmarks.report import Table, milliseconds, number, print_conditions, print_summary


class LstmEntrant(Entrant):
    stage = recurrent
    round_seconds = 0.1


def main() -> None:
    parser = options.parser(__doc__)
    options.add_algorithm(parser)
    options.add_rounds(parser)
    arguments = parser.parse_args()
    settings = options.settings(arguments)
    by_label = {row.label: row for row in recurrent.ROWS}
    rows = [by_label[label] for label in options.choose(arguments.rows, by_label, "--rows")]
    peers = [name for name in runtimes.PEERS if name in contenders.installed_peers()]
    print_conditions(settings, [TFCONV, *peers])
    for training, names in ((False, [TFCONV, *peers]), (True, [TFCONV, PYTORCH])):
        print()
        headings = (f"{TITLES[name]} ms" for name in names)
        table = Table(
            "Training" if training else "Inference", "Sizes" + " " * 22, *headings, "vs best"
        )
        entrants, results = [LstmEntrant(name, settings) for name in names], []
        with open_arena(entrants, arguments.rounds, settings.threads) as arena:
            for row in rows:
                results.append(result := arena.race(row._replace(training=training)))
                seconds = {name: timing.seconds for name, timing in result.timings.items()}
                table.row(
                    *(row.label + " †" * result.disturbed, row.sizes),
                    *(milliseconds(seconds.get(name)) for name in names),
                    number(result.speedup_over(result.best_peer), "x"),
                )
        print_summary(results)


if __name__ == "__main__":
    main()
