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


class Inputs(NamedTuple):
    arrays: list[Tensor]  # the frozen variables, the trained ones and the feeds
    first: Tensor
    batch: Tensor
    seeds: list[Tensor]


class Parts(NamedTuple, Generic[T]):
    """What a shard computes."""

    totals: Sequence[T]
    rows: Sequence[T]  # of the outputs that have them
    gradients: Sequence[T]
    statistics: Sequence[T]


@attrs.frozen(eq=False)
class Shard:
    """Beside its arrays, what sets one shard of one step apart."""

    step: int  # for random numbers
    samples: range
    batch: int
    seeds: Arrays | None  # the loss's gradient for each total, or None for just the totals


@attrs.frozen(eq=False)
class Outcome:
    """Of some shards: each one's totals and rows, and the sums of their shares of the rest."""

    totals: list[Arrays]
    rows: list[Arrays]
    sums: Arrays  # the gradients, and then the statistics

    def joined(*outcomes: Outcome) -> Outcome:
        with np.errstate(all="ignore"):
            columns = zip(*(each.sums for each in outcomes), strict=True)
            sums = [np.asarray(sum(others, first)) for first, *others in columns]
        totals = itertools.chain.from_iterable(each.totals for each in outcomes)
        return Outcome(list(totals), [rows for each in outcomes for rows in each.rows], sums)


class Replica:
    """A graph whose variables are fed. It has no state, so any worker can take any shard."""

    def __init__(self, inputs: Inputs, parts: Parts[Tensor]) -> None:
        self._inputs, self._parts = inputs, parts
        self._session: tc.Session | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replica, (self._inputs, self._parts)

    def run(
        self, engine: str, algorithm: str, shard: Shard, *parcels: dict[str, Arrays]
    ) -> Outcome:
        inputs, fetches = self._inputs, self._parts
        arrays = (array for parcel in parcels for array in parcel["arrays"])
        feeds: dict[Tensor, Any] = dict(zip(inputs.arrays, arrays, strict=True))
        feeds |= {inputs.first: shard.samples.start, inputs.batch: shard.batch}
        if shard.seeds is None:
            fetches = Parts(fetches.totals, [], [], [])
        else:
            feeds |= zip(inputs.seeds, shard.seeds, strict=True)
        with self._lock:  # a shard takes all the worker's threads
            if self._session is None:
                threads = distributed.get_worker().state.nthreads
                self._session = tc.Session(engine, threads, algorithm)
            self._session.step = shard.step
            totals, rows, gradients, statistics = self._session.run(fetches, feeds)
        share = len(shard.samples) / shard.batch if shard.batch else 1
        return Outcome([totals], [rows], [*gradients, *(each * share for each in statistics)])
