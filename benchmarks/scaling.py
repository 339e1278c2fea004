"""How tfconv's time changes with more threads, and with ten times the batch."""

import attrs

from benchmarks import options, tables
from benchmarks.contenders import TFCONV
from benchmarks.race import Entrant, alternate, open_arena
from benchmarks.report import Table, milliseconds, number, print_conditions

BATCH_FACTOR = 10


def main() -> None:
    parser = options.parser(__doc__)
    options.add_passes(parser)
    options.add_algorithm(parser)
    options.add_rounds(parser)
    parser.set_defaults(rows=",".join(tables.ARITHMETIC_BOUND))
    arguments = parser.parse_args()

    problems = options.problems(arguments, tables.LAYERS)
    settings = options.settings(arguments)
    single = Entrant(TFCONV, attrs.evolve(settings, threads=1))
    usual = Entrant(TFCONV, settings)
    large = Entrant(TFCONV, settings)
    print_conditions(settings, [TFCONV])
    table = Table(
        *("Row", "Pass", "1 thread ms", f"{settings.threads} threads ms", "Speed-up"),
        *(f"{BATCH_FACTOR}x batch ms", "Cost"),
    )
    speedups, costs = [], []
    with open_arena([single, usual, large], arguments.rounds, settings.threads) as arena:
        for problem in problems:
            larger = attrs.evolve(problem.layer, batch=BATCH_FACTOR * problem.layer.batch)
            arena.enter(attrs.evolve(problem, layer=larger), [large])
            arena.enter(problem, [single, usual])
            alternate(arena.entrants, arena.rounds)
            speedups.append(single.estimate / usual.estimate)
            costs.append(large.estimate / usual.estimate)
            table.row(
                *(problem.layer.name, problem.pass_.value, milliseconds(single.estimate)),
                *(milliseconds(usual.estimate), number(speedups[-1], "x")),
                *(milliseconds(large.estimate), number(costs[-1], "x")),
            )
    print(f"\n- {settings.threads} threads give at least {min(speedups):.2f}x one thread.")
    print(f"- {BATCH_FACTOR} times the batch costs at most {max(costs):.1f} times the time.")


if __name__ == "__main__":
    main()
