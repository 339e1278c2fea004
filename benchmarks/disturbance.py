"""Notices other programs using the processor.

One busy core can slow a library with spinning barriers a thousandfold, and fake a win over it.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.process import Process

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
TOLERATED_CORES = 0.15
TOLERATED_SECONDS = 0.05  # The kernel's accounts are coarse.


class DisturbanceMeter:
    """Runs from when it is made. Work in the given processes, or in this one, is not counted."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self._processes = list(processes)
        self._started, self._at_start = time.monotonic(), self._foreign_seconds()

    def disturbed(self) -> bool:
        tolerated = TOLERATED_SECONDS + TOLERATED_CORES * (time.monotonic() - self._started)
        return self._foreign_seconds() - self._at_start > tolerated

    def _foreign_seconds(self) -> float:
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        living = sum(_ticks_used(process.pid) for process in self._processes if process.running)
        own_and_ended = sum(os.times()[:4])
        return (user + nice + system - living) / TICKS_PER_SECOND - own_and_ended


def _ticks_used(pid: int) -> int:
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(after_name[11]) + int(after_name[12])
