"""Times the forward pass and both gradients of common layers, beside every installed peer."""

from benchmarks import options, tables
from benchmarks.race import open_arena
from benchmarks.random_layers import random_layers
from benchmarks.report import RaceReport


def main() -> None:
    parser = options.parser(__doc__)
    options.add_passes(parser)
    options.add_race(parser, time_limit=4)
    parser.add_argument("--random", type=int, metavar="N", help="N random layers, not the table")
    parser.add_argument("--seed", type=int, default=0, help="for --random")
    arguments = parser.parse_args()

    table = random_layers(arguments.random, arguments.seed) if arguments.random else tables.LAYERS
    problems = options.problems(arguments, table)
    entrants = options.entrants(arguments)
    if arguments.random:
        for layer in options.layers(arguments, table):
            print(f"- {layer.name}: {layer}")
        print()
    names = [entrant.name for entrant in entrants]
    report = RaceReport(options.settings(arguments), names, arguments.all_times)
    with open_arena(entrants, arguments.rounds, arguments.threads) as arena:
        for problem in problems:
            report.add(arena.race(problem))
    report.finish(arguments.json)


if __name__ == "__main__":
    main()
