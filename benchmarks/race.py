"""The method: separate processes, checked results, alternating rounds, medians."""

import contextlib
import math
import os
import signal
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import attrs

from benchmarks import worker
from benchmarks.contenders import PYTORCH, TFCONV, USE_FFT
from benchmarks.contenders.base import Settings
from benchmarks.disturbance import DisturbanceMeter
from benchmarks.networks.table import Network
from benchmarks.process import CallError, Process
from benchmarks.workloads import Problem

Value = TypeVar("Value")

# A peer this many times slower than the best one cannot win, and sits out the remaining rounds.
OUTCLASSED = 3
PEER_MEMORY = min(8e9, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3)
# TensorFlow turns oneDNN on by itself only for some processors.
PEER_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1"}


@attrs.frozen
class Timing:
    seconds: float
    variant: str


@attrs.frozen
class Result:
    problem: Problem | Network
    timings: dict[str, Timing]
    notes: list[str]
    # Whether other programs were using the processor.
    disturbed: bool

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.timings if name != TFCONV]
        return min(peers, key=lambda name: self.timings[name].seconds, default=None)

    def speedup_over(self, peer: str | None) -> float | None:
        if peer is None or peer not in self.timings or TFCONV not in self.timings:
            return None
        return self.timings[peer].seconds / self.timings[TFCONV].seconds


class Entrant:
    """A contender in its process. A peer that fails is noted; tfconv failing ends the run."""

    # Its `write_data`, `list_variants` and `audition` are what differs between kinds of problem.
    stage: ModuleType = worker
    round_seconds = 0.03
    # Long calls hardly vary, so a contender that has had this long sits out the remaining rounds.
    enough_seconds = 1.0

    def __init__(self, name: str, settings: Settings, time_limit: float = math.inf) -> None:
        self.name, self._settings, self._time_limit = name, settings, time_limit
        self.process = Process(settings.threads, PEER_ENVIRONMENT)

    def enter(self, problem: Problem | Network, folder: Path) -> None:
        """Tries every variant and keeps the fastest one that is right."""
        self._problem, self._folder = problem, folder
        self.notes: list[str] = []
        self.variant: str | None = None
        self.samples: list[float] = []
        self.estimate = math.inf
        if self.process.running:
            self.process.call(worker.keep_only, None)
        if isinstance(problem, Problem) and problem.needs_fft and self.name not in USE_FFT:
            self.notes.append(f"{self.name}: not tried, as it would sum every tap")
            return
        survived = True
        for variant in self._start():
            seconds = self._audition(variant)
            if seconds < self.estimate:
                self.variant, self.estimate, survived = variant, seconds, True
            survived &= self.process.running
        if self.variant is not None and not survived:
            self._audition(self.variant)
        if self.process.running:
            self.process.call(worker.keep_only, self.variant)

    def run_round(self) -> None:
        samples = self._attempt(self.variant, worker.sample, self.variant, self.round_seconds)
        if samples is None:
            self.variant, self.estimate = None, math.inf
        else:
            self.samples += samples
            self.estimate = statistics.median(self.samples)

    def _start(self) -> list[str]:
        """Loads the library outside the time limit, and returns its variants."""
        arguments = (self.name, self._settings, self._problem)
        return self._attempt("import", self.stage.list_variants, *arguments, limited=False) or []

    def _audition(self, variant: str) -> float:
        if not self.process.running:
            self._start()
        arguments = (self.name, self._settings, self._problem, self._folder, variant)
        return self._attempt(variant, self.stage.audition, *arguments) or math.inf

    def _attempt(
        self, step: str | None, function: Callable[..., Value], *args: Any, limited: bool = True
    ) -> Value | None:
        try:
            if limited and self.name != TFCONV:
                return self.process.call(
                    function, *args, seconds=self._time_limit, memory=PEER_MEMORY
                )
            return self.process.call(function, *args)
        except CallError as error:
            if self.name == TFCONV:
                raise SystemExit(f"tfconv FAILED on {self._problem}: {error}") from None
            self.notes.append(f"{self.name} ({step}): {' '.join(str(error).split())[:100]}")
            return None


def alternate(entrants: Sequence[Entrant], rounds: int) -> None:
    """Times those that have entered, in turn, so that a slow spell of the machine hits all."""
    for _ in range(rounds):
        best_peer = min((e.estimate for e in entrants if e.name != TFCONV), default=math.inf)
        for entrant in entrants:
            if entrant.variant is not None and _needs_round(entrant, best_peer):
                entrant.run_round()


def _needs_round(entrant: Entrant, best_peer: float) -> bool:
    if entrant.name != TFCONV and entrant.estimate > OUTCLASSED * best_peer:
        # While it is cheap: one round, lest a bad moment rule a peer out, and every round for
        # PyTorch, whose ratio is reported even where it loses.
        wanted = not entrant.samples or entrant.name == PYTORCH
        return wanted and entrant.estimate < entrant.round_seconds
    return len(entrant.samples) < 2 or sum(entrant.samples) < entrant.enough_seconds


@attrs.frozen
class Arena:
    """Where races are run, one problem at a time."""

    entrants: Sequence[Entrant]
    rounds: int
    # Holds the latest problem's operands and exact result.
    folder: Path
    # Computes that result. BLAS threads spin too, so it needs a process of its own.
    _referee: Process

    def enter(self, problem: Problem | Network, entrants: Sequence[Entrant]) -> None:
        self._referee.call(entrants[0].stage.write_data, problem, self.folder)
        for entrant in entrants:
            entrant.enter(problem, self.folder)

    def race(self, problem: Problem | Network) -> Result:
        meter = DisturbanceMeter([self._referee, *(e.process for e in self.entrants)])
        self.enter(problem, self.entrants)
        alternate(self.entrants, self.rounds)
        timings = {e.name: Timing(e.estimate, e.variant) for e in self.entrants if e.variant}
        notes = [note for entrant in self.entrants for note in entrant.notes]
        return Result(problem, timings, notes, meter.disturbed())


@contextlib.contextmanager
def open_arena(entrants: Sequence[Entrant], rounds: int, threads: int) -> Iterator[Arena]:
    # Being terminated should remove the data and end the children, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for entrant in entrants:
            stack.enter_context(entrant.process)
        yield Arena(entrants, rounds, folder, stack.enter_context(Process(threads)))
