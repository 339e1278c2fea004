"""Running steps in order on a thread of their own."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

# Takes the result or None, the error or None, and the seconds that the step took.
Callback = Callable[[Any, BaseException | None, float], object]

_MOST_WAITING = 16  # each holds a copy of its feeds


class Background:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._executor = ThreadPoolExecutor(1, "tfconv-training")
        self._pending: list[Future[Any]] = []
        self._here = threading.local()

    def submit(self, work: Callable[[], Any], callback: Callback | None) -> Future[Any]:
        """The future is done once the callback has returned. It raises what either raised."""
        self.wait(leaving=_MOST_WAITING - 1)

        def run() -> Any:
            self._here.is_worker, start = True, time.perf_counter()
            try:
                result = work()
            except Exception as error:
                if callback:
                    callback(None, error, time.perf_counter() - start)
                raise
            if callback:
                callback(result, None, time.perf_counter() - start)
            return result

        self._pending.append(future := self._executor.submit(run))
        return future

    def wait(self, leaving: int = 0) -> None:
        """Until at most that many steps are left. A callback does not wait for later ones."""
        if self._process != os.getpid():
            Background.__init__(self)  # a forked child has none of the parent's threads
        while len(self._pending) > leaving and not hasattr(self._here, "is_worker"):
            oldest = self._pending[:1]
            wait(oldest)
            with contextlib.suppress(ValueError, IndexError):  # another thread may have removed it
                self._pending.remove(oldest[0])
