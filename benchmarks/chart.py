"""Draws tfconv's speed-up over the best peer, from the results that `--json` saved."""

import argparse
import json
import math
import statistics
from fractions import Fraction
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.workloads import Pass

# The colours stay apart for colour-blind readers.
SERIES = {
    Pass.FORWARD: ("Forward", "#0072b2"),
    Pass.INPUT_GRADIENT: ("Input gradient", "#e69f00"),
    Pass.FILTER_GRADIENT: ("Filter gradient", "#009e73"),
}
BAR_HEIGHT = 0.27
INK = "#444444"


def draw(record: dict[str, Any]) -> Figure:
    speedups = {
        (r["row"], Pass(r["pass"])): r["speedup"] for r in record["results"] if r["speedup"]
    }
    if not speedups:
        raise SystemExit("Nothing to draw: no row has times for both tfconv and a peer.")
    rows = list(dict.fromkeys(row for row, _ in speedups))
    figure = Figure(figsize=(8, 1.6 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for pass_, (label, colour) in SERIES.items():
        values, places = [], []
        for place, row in enumerate(rows):
            present = [other for other in Pass if (row, other) in speedups]
            if pass_ in present:
                values.append(speedups[row, pass_])
                places.append(place + BAR_HEIGHT * (present.index(pass_) - (len(present) - 1) / 2))
        if values:
            # Bars grow from the tie, so a loss points left.
            widths = [value - 1 for value in values]
            bars = axes.barh(places, widths, BAR_HEIGHT, left=1, color=colour, label=label)
            axes.bar_label(bars, [f"{v:.1f}" for v in values], padding=2, fontsize=7, color=INK)

    lowest = min(1, *speedups.values()) / 1.2
    highest = max(2, *speedups.values()) * 1.2
    powers = range(math.ceil(math.log2(lowest)), math.floor(math.log2(highest)) + 1)
    axes.set(xscale="log", xlim=(lowest, highest), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(
        [2.0**power for power in powers], [f"{Fraction(2) ** power}×" for power in powers]
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.axvline(1, color=INK, linewidth=1)
    mean = statistics.geometric_mean(speedups.values())
    axes.set_title(f"tfconv's speed-up over the best peer: geometric mean {mean:.1f}×", loc="left")
    axes.set_xlabel(f"{record['processor']}, {record['settings']['threads']} threads", color=INK)
    figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file saved by --json")
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    arguments = parser.parse_args()

    figure = draw(json.loads(arguments.results.read_text()))
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "tfconv", "svg.fonttype": "none"}):
        figure.savefig(arguments.picture, dpi=160, metadata={"Date": None})


if __name__ == "__main__":
    main()
