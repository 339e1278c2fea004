"""The part of a training step that a worker runs on its shard of the batch."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import numpy as np
from dask import distributed

import tfconv as tc
from tfconv.graph.tensor import Tensor

T = TypeVar("T")
Arrays = Sequence[np.ndarray]


class Parts(NamedTuple, Generic[T]):
    """What a shard gives."""

    totals: Sequence[T]
    rows: Sequence[T]  # of the outputs that have one for each sample
    summands: Sequence[T]  # the gradients and the batch statistics


@attrs.frozen(eq=False)
class Shard:
    """Beside its arrays, what sets one shard of one step apart."""

    step: int  # for random numbers
    first: int  # of its samples, in the batch
    share: float  # of the batch
    seeds: Arrays | None  # the loss's gradient for each total, or None for a forward pass


class Replica:
    """A graph whose variables are fed. It has no state, so any worker can take any shard."""

    def __init__(self, feeds: list[Tensor], results: Parts[Tensor]) -> None:
        # Frozen variables, trained ones, the shard's arrays, and then its first, share and seeds.
        self._feeds = feeds
        self._results = results
        self._session: tc.Session | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replica, (self._feeds, self._results)

    def run(
        self, engine: str, algorithm: str, shard: Shard, *parcels: dict[str, Arrays]
    ) -> Parts[Any]:
        """Each total and each output's rows come in a list, which `joined` extends."""
        arrays = [array for parcel in parcels for array in parcel["arrays"]]
        values: list[Any] = [*arrays, shard.first, shard.share, *(shard.seeds or ())]
        fetches = Parts(self._results.totals, [], []) if shard.seeds is None else self._results
        with self._lock:  # a shard takes all the worker's threads
            if self._session is None:
                threads = distributed.get_worker().state.nthreads
                self._session = tc.Session(engine, threads, algorithm)
            self._session.step = shard.step
            feeds = dict(zip(self._feeds, values, strict=False))
            totals, rows, summands = self._session.run(fetches, feeds)
        return Parts([[each] for each in totals], [[each] for each in rows], summands)


def joined(*shards: Parts[Any]) -> Parts[Any]:
    """Adds up the summands, and lists the shards' totals and rows in order."""
    totals, rows, summands = (zip(*parts, strict=True) for parts in zip(*shards, strict=True))
    with np.errstate(all="ignore"):
        sums = [np.asarray(sum(others, first)) for first, *others in summands]
    chain = itertools.chain.from_iterable
    return Parts([[*chain(each)] for each in totals], [[*chain(each)] for each in rows], sums)
