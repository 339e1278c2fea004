"""Running a replica's shards as Dask's tasks, whatever becomes of the workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dask import distributed

from tfconv.distributed.replica import Arrays, Outcome, Replica, Shard
from tfconv.graph.cache import BoundedCache
from tfconv.graph.errors import DeviceError
from tfconv.graph.snapshot import Snapshot

T = TypeVar("T")

_ATTEMPTS = 5
_FAN_IN = 4
_KEPT = 12
# What Dask raises when a worker has gone, with data that only it had or in mid-transfer.
_LOSSES = (concurrent.futures.CancelledError, distributed.KilledWorker, OSError)
_SECONDS_FOR_A_NAMED_WORKER, _SECONDS_FOR_ANY_WORKER = 2, 60


class Cluster:
    def __init__(self, client: Any, engine: str, algorithm: str) -> None:
        self._client, self._settings = client, (engine, algorithm)
        # What stays on the workers from step to step, with the version that it is of.
        self._kept: BoundedCache[object, tuple[object, Any]] = BoundedCache(_KEPT)

    def workers(self) -> list[str]:
        if not (threads := self._client.nthreads()):
            try:
                self._client.wait_for_workers(1, timeout=_SECONDS_FOR_ANY_WORKER)
            except TimeoutError:
                raise DeviceError(
                    f"DataParallel: the cluster has had no worker for {_SECONDS_FOR_ANY_WORKER} s"
                ) from None
        return sorted(threads or self._client.nthreads())

    def surviving(self, attempt: Callable[[], T]) -> T:
        """Dask repeats lost tasks, but not lost data. The client has all that, and starts over."""
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(*_LOSSES):
                return attempt()
            self._kept.clear()
        return attempt()

    def loaded(
        self, replica: Replica, frozen: Sequence[Snapshot], trained: Sequence[Snapshot],
        data: Sequence[Arrays],
    ) -> Callable[[Sequence[Shard]], Outcome]:  # fmt: skip
        """Sends all these. The function runs the shards."""
        homes = list(itertools.islice(itertools.cycle(self.workers()), len(data)))
        graph = self._keep(replica, None, lambda: replica)
        variables = [
            self._keep(name, [each.version for each in values], functools.partial(_parcel, values))
            for name, values in (("frozen", frozen), ("trained", trained))
        ]
        parcels = [
            self._send({"arrays": arrays}, workers=[home], timeout=_SECONDS_FOR_A_NAMED_WORKER)
            for arrays, home in zip(data, homes, strict=True)
        ]
        submit = functools.partial(self._client.submit, pure=False)

        def run(shards: Sequence[Shard]) -> Outcome:
            parts = [
                submit(
                    Replica.run, graph, *self._settings, shard, *variables, parcel,
                    workers=[home], allow_other_workers=True,
                )
                for shard, parcel, home in zip(shards, parcels, homes, strict=True)
            ]  # fmt: skip
            while len(parts) > 1:
                starts = range(0, len(parts), _FAN_IN)
                parts = [
                    submit(Outcome.joined, *parts[start : start + _FAN_IN]) for start in starts
                ]
            outcome: Outcome = parts[0].result()
            return outcome

        return run

    def _keep(self, name: object, version: Any, make: Callable[[], object]) -> Any:
        """It goes to one worker, and the others fetch it from their peers."""
        known, future = self._kept.get(name, (None, None))
        if future is None or known != version or future.status != "finished":
            self._kept.put(name, (version, future := self._send(make())))
        return future

    def _send(self, value: object, **options: Any) -> Any:
        return self._client.scatter([value], hash=False, **options)[0]


def _parcel(values: Sequence[Snapshot]) -> dict[str, Arrays]:
    return {"arrays": [value.array for value in values]}
