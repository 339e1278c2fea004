"""Runs functions in a child process that is frozen between calls.

Idle thread pools spin, so a library that has just finished would steal cores from the next.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

ROOT = Path(__file__).parent.parent
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# These would keep OpenBLAS from choosing its best kernels.
REMOVED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
WATCH_SECONDS = 0.1


class CallError(Exception):
    """A call raised or crashed, or was stopped for its time or memory."""


def memory_of(pid: int, field: str = "VmRSS") -> int:
    """Bytes resident now, or with "VmHWM" at the most."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(field):
            return int(line.split()[1]) * 1024
    return 0


class Process:
    """The child starts on the first call, and again on the first call after it has ended."""

    def __init__(self, threads: int, environment: Mapping[str, str] | None = None) -> None:
        self._threads = threads
        inherited = {k: v for k, v in os.environ.items() if k not in REMOVED_VARIABLES}
        limits = dict.fromkeys(THREAD_VARIABLES, str(threads))
        self._environment = {**inherited, **limits, **(environment or {})}
        self.running = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._child.pid

    def call(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        seconds: float = float("inf"),
        memory: float = float("inf"),
    ) -> Result:
        """Calls a module-level function in the child, within the given limits."""
        if not self.running:
            self._start()
        self._child.send_signal(signal.SIGCONT)
        try:
            self._pipe.send((function, arguments))
            self._wait(seconds, memory)
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            status = self._child.wait()
            self.close()
            raise CallError(f"crashed with status {status}: {last_words}") from None
        self._child.send_signal(signal.SIGSTOP)
        if error is not None:
            raise CallError(error)
        return result

    def close(self) -> None:
        if self.running:
            self.running = False
            self._child.kill()
            self._child.wait()
            self._pipe.close()
            self._log.close()

    def _start(self) -> None:
        self._pipe, far_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        self._child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(far_end.fileno()), str(self._threads)],
            cwd=ROOT,
            env=self._environment,
            pass_fds=[far_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            # Should this process be killed, the kernel hangs up on an orphaned, stopped group.
            process_group=0,
        )
        far_end.close()
        self.running = True

    def _wait(self, seconds: float, memory: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._pipe.poll(WATCH_SECONDS):
            if time.monotonic() > deadline:
                self.close()
                raise CallError(f"stopped after {seconds:g} s")
            if memory_of(self.pid) > memory:
                self.close()
                raise CallError(f"stopped at {memory / 1e9:.1f} GB")


def _serve(pipe: Connection, threads: int) -> None:
    # The one limit that every library obeys: XLA has no setting for its thread count.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            pipe.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
