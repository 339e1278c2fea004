"""Times inference on whole networks, beside ONNX Runtime, OpenVINO and PyTorch.

It also measures the memory that activations take, and ResNet-50's time to its first result.
It needs onnx and onnxruntime, whose results the others are checked against. The `bench` extra has
the rest, but brings openvino-telemetry, which is best left out: pip install --no-deps openvino.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import contenders, options
from benchmarks.contenders import TFCONV, TITLES
from benchmarks.contenders.base import Settings
from benchmarks.networks import memory, runtimes, worker
from benchmarks.networks.table import NETWORKS, RESNET_50, WARM_UP, Network
from benchmarks.process import Process
from benchmarks.race import Entrant, Result, open_arena
from benchmarks.report import Table, milliseconds, number, print_conditions, print_summary

MEBIBYTE = 2**20


class NetworkEntrant(Entrant):
    stage = worker
    round_seconds = 0.3
    enough_seconds = 1.2


def main() -> None:
    arguments = _parser().parse_args()
    settings = options.settings(arguments)
    by_label = {network.label: network for network in NETWORKS}
    networks = [by_label[label] for label in options.choose(arguments.rows, by_label, "--rows")]
    names = [TFCONV]
    if arguments.peers != "none":
        installed = [name for name in runtimes.PEERS if name in contenders.installed_peers()]
        names += options.choose(arguments.peers, installed, "--peers (installed)")

    print_conditions(settings, names)
    table = Table("Network", "Input" + " " * 7, *(f"{TITLES[n]} ms" for n in names), "vs best")
    entrants = [NetworkEntrant(name, settings) for name in names]
    results = []
    with open_arena(entrants, arguments.rounds, settings.threads) as arena:
        for network in networks:
            results.append(arena.race(network))
            table.row(*_cells(network, results[-1], names))
        print_summary(results)
        if arguments.profile:
            for network in networks:
                steps = entrants[0].process.call(worker.profile, settings, network, arena.folder)
                print(f"\n{network}\n{steps}")
        if not arguments.times_only:
            _print_memory(settings, networks, arena.folder)
            if RESNET_50 in networks:
                _print_first_result(settings, RESNET_50, arena.folder)


def _parser() -> argparse.ArgumentParser:
    parser = options.parser(__doc__)
    options.add_algorithm(parser)
    options.add_rounds(parser)
    peers = ", ".join(runtimes.PEERS)
    parser.add_argument("--peers", metavar="A,B", help=f"none, or some of {peers}")
    parser.add_argument("--profile", action="store_true", help="show tfconv's time in each step")
    parser.add_argument("--times-only", action="store_true", help="skip memory and first result")
    return parser


def _cells(network: Network, result: Result, names: list[str]) -> list[str]:
    seconds = {name: timing.seconds for name, timing in result.timings.items()}
    return [
        network.label + (" †" if result.disturbed else ""),
        "×".join(map(str, network.input_shape)),
        *(milliseconds(seconds.get(name)) for name in names),
        number(result.speedup_over(result.best_peer), "x"),
    ]


def _print_memory(settings: Settings, networks: list[Network], folder: Path) -> None:
    with Process(settings.threads) as process:
        process.call(worker.write_data, WARM_UP, folder)
    print()
    table = Table("Network", "Activations MiB", "ONNX Runtime's MiB", "Packed weights MiB")
    for network in networks:
        usages = []
        for name in (TFCONV, runtimes.ONNX_RUNTIME):
            with Process(settings.threads) as process:
                usages.append(process.call(memory.measure, name, settings, network, folder))
        ours, theirs = usages
        counts = (ours.activations, theirs.activations, ours.packed_weights)
        table.row(network.label, *(number(count / MEBIBYTE) for count in counts))


def _print_first_result(settings: Settings, network: Network, folder: Path) -> None:
    print()
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            with Process(settings.threads, {"TFCONV_CACHE_DIR": cache}) as process:
                seconds = process.call(worker.first_result_seconds, settings, network, folder)
            print(f"- First result of {network} with {state} kernel cache: {seconds:.2f} s.")


if __name__ == "__main__":
    main()
