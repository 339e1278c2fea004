"""Markdown tables that print row by row, and results as JSON."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from benchmarks import contenders
from benchmarks.contenders import PYTORCH, TFCONV
from benchmarks.contenders.base import Settings
from benchmarks.race import Result

MISSING = "–"
LABELS = 2  # The row and the pass are aligned left; the other columns, right.


class Table:
    """Prints its heading at once."""

    def __init__(self, *headings: str, first_width: int = 14) -> None:
        self._widths = [first_width, *(max(len(heading), 7) for heading in headings[1:])]
        self.row(*headings)
        rules = ["-" * (width - 1) for width in self._widths]
        self.row(*(f":{rule}" if i < LABELS else f"{rule}:" for i, rule in enumerate(rules)))

    def row(self, *cells: str) -> None:
        aligned = (
            cell.ljust(width) if i < LABELS else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(cells, self._widths, strict=True))
        )
        print("|", " | ".join(aligned), "|", flush=True)


def number(value: float | None, suffix: str = "") -> str:
    """At least three significant digits, without an exponent."""
    if value is None:
        return MISSING
    decimals = max(0, 2 - math.floor(math.log10(abs(value) or 1)))
    return f"{value:.{decimals}f}{suffix}"


def milliseconds(seconds: float | None) -> str:
    return number(None if seconds is None else seconds * 1e3)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(models, "unknown processor")


def print_conditions(settings: Settings, names: Sequence[str]) -> None:
    libraries = ", ".join(contenders.title_and_version(name) for name in names)
    print(f"{processor()}, threads={settings.threads}, engine={settings.engine}. {libraries}.\n")


class RaceReport:
    """A row for each result, then the summary. A ratio is a peer's time over tfconv's."""

    def __init__(
        self, settings: Settings, names: Sequence[str], all_times: bool, extra: Sequence[str] = ()
    ) -> None:
        self._settings, self._names = settings, names
        self._results: list[Result] = []
        peers = [name for name in names if name != TFCONV]
        self._shown = peers if all_times or TFCONV not in names else []
        print_conditions(settings, names)
        self._table = Table(
            *("Row", "Pass", "tfconv ms", "GFLOP/s", "vs PyTorch"),
            *("Best peer   ", "Its ms", "vs best"),
            *extra,
            *(f"{contenders.TITLES[name]} ms" for name in self._shown),
            first_width=22 if extra else 16,
        )

    def add(self, result: Result, *extra: str) -> None:
        self._results.append(result)
        seconds = {name: timing.seconds for name, timing in result.timings.items()}
        problem, ours, best = result.problem, seconds.get(TFCONV), result.best_peer
        self._table.row(
            problem.layer.name + (" †" if result.disturbed else ""),
            problem.pass_.value,
            milliseconds(ours),
            number(problem.flops / ours / 1e9 if ours else None),
            number(result.speedup_over(PYTORCH), "x"),
            contenders.TITLES[best] if best else MISSING,
            milliseconds(seconds[best] if best else None),
            number(result.speedup_over(best), "x"),
            *extra,
            *(milliseconds(seconds.get(name)) for name in self._shown),
        )

    def finish(self, json_path: Path | None) -> None:
        print_summary(self._results)
        if json_path:
            json_path.write_text(json.dumps(self._record(), indent=1) + "\n")

    def _record(self) -> dict[str, object]:
        return {
            "processor": processor(),
            "settings": attrs.asdict(self._settings),
            "libraries": [contenders.title_and_version(name) for name in self._names],
            "results": [
                {
                    "row": result.problem.layer.name,
                    "pass": result.problem.pass_.value,
                    "layer": attrs.asdict(result.problem.layer),
                    "flops": result.problem.flops,
                    "timings": {name: attrs.asdict(t) for name, t in result.timings.items()},
                    "best_peer": result.best_peer,
                    "speedup": result.speedup_over(result.best_peer),
                    "disturbed": result.disturbed,
                    "notes": result.notes,
                }
                for result in self._results
            ],
        }


def print_summary(results: Sequence[Result]) -> None:
    print()
    _summarise("PyTorch", {r.problem.label: r.speedup_over(PYTORCH) for r in results})
    _summarise("the best peer", {r.problem.label: r.speedup_over(r.best_peer) for r in results})
    if any(result.disturbed for result in results):
        print("- † Other programs were using the processor: do not trust this row.")
    notes = [f"- {r.problem.label}: {note}" for r in results for note in r.notes]
    if notes:
        print("\nDropped:", *notes, sep="\n")


def _summarise(rival: str, ratios: Mapping[str, float | None]) -> None:
    known = {label: ratio for label, ratio in ratios.items() if ratio}
    if known:
        mean = statistics.geometric_mean(known.values())
        worst = min(known, key=known.__getitem__)
        print(
            f"- Against {rival}, over {len(known)} rows: geometric mean {mean:.2f}x, "
            f"minimum {known[worst]:.2f}x ({worst})."
        )
