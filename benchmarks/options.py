"""Command-line options that several benchmarks share."""

import argparse
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks import contenders
from benchmarks.contenders.base import Settings
from benchmarks.race import Entrant
from benchmarks.workloads import Layer, Pass, Problem


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    cores = len(os.sched_getaffinity(0))
    result.add_argument("--rows", metavar="A,B", help="only these rows")
    result.add_argument(
        "--threads", type=int, default=cores, choices=range(1, cores + 1), metavar="N"
    )
    result.add_argument("--engine", choices=["cpu", "numpy"], default="cpu")
    return result


def add_passes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--passes", metavar="A,B", help="some of forward, input, filter")


def add_algorithm(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--algorithm", choices=["auto", "direct"], default="auto")


def add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")


def add_race(parser: argparse.ArgumentParser, time_limit: float) -> None:
    add_algorithm(parser)
    add_rounds(parser)
    peers = ", ".join(contenders.PEERS)
    parser.add_argument("--peers", metavar="A,B", help=f"none, or some of {peers}")
    parser.add_argument("--peers-only", action="store_true", help="leave tfconv out")
    parser.add_argument("--all-times", action="store_true", help="show every peer's time")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=time_limit,
        metavar="SECONDS",
        help="for a peer to build and try one variant",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results here too")


def choose(listed: str | None, known: Collection[str], option: str) -> list[str]:
    """The names in a comma-separated list, or all the known ones without a list."""
    names = list(known) if listed is None else listed.split(",")
    for name in names:
        if name not in known:
            raise SystemExit(f"{option}: {name!r} is not one of {', '.join(known)}")
    return names


def layers(arguments: argparse.Namespace, table: Sequence[Layer]) -> list[Layer]:
    by_name = {layer.name: layer for layer in table}
    return [by_name[name] for name in choose(arguments.rows, by_name, "--rows")]


def problems(arguments: argparse.Namespace, table: Sequence[Layer]) -> list[Problem]:
    passes = choose(arguments.passes, [pass_.value for pass_ in Pass], "--passes")
    return [Problem(layer, Pass(name)) for layer in layers(arguments, table) for name in passes]


def settings(arguments: argparse.Namespace) -> Settings:
    return Settings(arguments.threads, arguments.engine, arguments.algorithm)


def entrants(arguments: argparse.Namespace) -> list[Entrant]:
    names = [] if arguments.peers_only else [contenders.TFCONV]
    if arguments.peers != "none":
        names += choose(arguments.peers, contenders.installed_peers(), "--peers (installed)")
    return [Entrant(name, settings(arguments), arguments.time_limit) for name in names]
